"""Where a model comes from, as the user writes it."""

import os
import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import ClassVar
from urllib.parse import quote_plus, unquote

from corral.errors import InvalidRequest, ModelError
from corral.modelinfo.header import SPLIT, part_names

LATEST = ":latest"
"""The tag that Ollama's clients add to a name that has none."""

_NAME = r"\w[\w.-]*"
_REPOSITORY = re.compile(rf"(?P<id>{_NAME}/{_NAME})(?::(?P<tag>[^\x00-\x1f]+))?", re.ASCII)
_HUB_PREFIX = re.compile(r"(https?://)?(www\.)?(hf|huggingface)\.co/|hf://", re.IGNORECASE)
_HUB_PAGE = re.compile(
    rf"(?P<id>{_NAME}/{_NAME})(?:/tree/main|/(?:blob|resolve)/main/(?P<tag>.+\.gguf))", re.ASCII
)
_REVISION = re.compile(
    rf"(?P<id>{_NAME}/{_NAME})(?:(?::[^@]+)?@|/(?:tree|blob|resolve|commit)/)(?P<revision>[\w.-]+).*",
    re.ASCII,
)
_OLLAMA_PAGE = re.compile(r"(https?://)?(registry\.)?ollama\.(com|ai)/(library/)?")
_OLLAMA_NAME = re.compile(rf"{_NAME}(:{_NAME})?", re.ASCII)


@dataclass(frozen=True)
class GgufFile:
    """A GGUF file on this machine: its first part, if it is split."""

    path: Path
    tag: ClassVar[None] = None

    @property
    def default_name(self) -> str:
        return stem(self.path.name)

    def __str__(self) -> str:
        return str(self.path)


@dataclass(frozen=True)
class Folder:
    """A folder of GGUF files or of safetensors. The tag picks a file or a weight type."""

    path: Path
    tag: str | None = None

    @property
    def default_name(self) -> str:
        return self.path.name

    def __str__(self) -> str:
        return _tagged(str(self.path), self.tag)


@dataclass(frozen=True)
class Repository:
    """A Hugging Face repository, whose contents and tag are those of a `Folder`."""

    id: str
    tag: str | None = None

    @property
    def default_name(self) -> str:
        return _tagged(self.id, self.tag)

    def __str__(self) -> str:
        # Without the host, the text could be parsed again as a relative path.
        return f"hf.co/{self.default_name}"


Source = GgufFile | Folder | Repository


def parse_source(text: str, base: Path) -> Source:
    """What `text` names. A path that exists wins over a repository spelt the same way."""
    if text.lower().endswith(LATEST) and not absolute_path(text, base).exists():
        return parse_source(text[: -len(LATEST)], base)
    if _HUB_PREFIX.match(text) or not text or "://" in text:
        return _remote(text)

    if (path := absolute_path(text, base)).exists():
        return _local(path, None)
    location, _, tag = text.rpartition(":") if ":" in text else (text, "", "")
    if location and (path := absolute_path(location, base)).exists():
        return _local(path, tag or None)

    if location.lower().endswith((".gguf", ".safetensors")):
        raise ModelError(f"The file {path} does not exist.")
    is_remote = _REPOSITORY.fullmatch(text) or _OLLAMA_PAGE.match(text) or _at_revision(text)
    if "/" in location and not is_remote:
        raise ModelError(f"The folder {path} does not exist.")
    return _remote(text)


def parse_repository(text: str) -> Repository:
    """Read what a client sent. The disk is not looked at, so no answer tells what is on it."""
    try:
        return _remote(text.removesuffix(LATEST), "is not a Hugging Face repository")
    except ModelError as error:
        raise InvalidRequest(error.message, param="model") from None


def repository_key(name: str) -> str | None:
    """What all spellings of one repository and tag have in common. None if `name` is not one."""
    start = prefix.end() if (prefix := _HUB_PREFIX.match(name)) else 0
    key = name[start:].lower().removesuffix(LATEST)
    return key if _REPOSITORY.fullmatch(key) else None


def split_name(argument: str) -> tuple[str, str]:
    """The two parts of `[NAME=]SOURCE`. A path that exists, or a URL, may hold a `=` itself."""
    name, _, source = argument.partition("=")
    is_whole = os.path.exists(argument)  # noqa: PTH110 (Path.exists raises on long names)
    return ("", argument) if not source or "://" in name or is_whole else (name, source)


def _remote(
    text: str, refusal: str = "is not a GGUF file, a folder or a Hugging Face repository"
) -> Repository:
    prefix = _HUB_PREFIX.match(text)
    path = unquote(text[prefix.end() :].partition("?")[0]).rstrip("/") if prefix else text
    match = _REPOSITORY.fullmatch(path) or (_HUB_PAGE.fullmatch(path) if prefix else None)
    if match and not _at_revision(path) and not _OLLAMA_PAGE.match(text):
        return Repository(match["id"], match["tag"])
    if revision := _REVISION.fullmatch(path):
        raise ModelError(
            f"{text} is not a repository's main branch, or a GGUF file on it, which is all that "
            f"corral follows. Run `hf download {revision['id']} --revision {revision['revision']} "
            "--local-dir FOLDER`, and name that folder."
        )
    if prefix:
        raise ModelError(f"{text} is not the address of a model repository, or of a GGUF file.")
    raise ModelError(f"'{text}' {refusal} (org/repo).{_where_to_look(text)}")


def _at_revision(text: str) -> bool:
    return "@" in text and bool(_REVISION.fullmatch(text))


def _where_to_look(text: str) -> str:
    name = _OLLAMA_PAGE.sub("", text, count=1) if _OLLAMA_PAGE.match(text) else text
    if _OLLAMA_NAME.fullmatch(name.rpartition("/")[2]) and (name != text or "/" not in text):
        search = quote_plus(name.rpartition("/")[2].replace(":", " "))
        return (
            " corral does not use Ollama's library. Find the model at "
            f"https://huggingface.co/models?library=gguf&search={search} and write "
            f"{name}=ORG/REPO to give it this name."
        )
    return " Download the file, and give its path." if "://" in text else ""


def _local(path: Path, tag: str | None) -> GgufFile | Folder:
    if path.is_dir():
        return Folder(path, tag)
    if path.suffix in (".safetensors", ".pt", ".pth") or path.match("pytorch_model*.bin"):
        raise ModelError(f"{path} holds only weights. Name its folder, {path.parent}.")
    if tag:
        raise ModelError(f"{path} is served as it is, so ':{tag}' does not apply. Leave it out.")

    parts = [path.with_name(name) for name in part_names(path.name)]
    for part in parts:
        if not part.exists():
            raise ModelError(f"The file {part} does not exist. A split model needs every part.")
    return GgufFile(parts[0])


def absolute_path(text: str, base: Path) -> Path:
    # Links are not followed: in the Hugging Face cache they lead to files named by their hash.
    # Path.expanduser would raise on an unknown user, where "does not exist" says it better.
    return Path(os.path.normpath(base.absolute() / os.path.expanduser(text)))  # noqa: PTH111


def stem(name: str) -> str:
    """A GGUF file's name without its folder, part number and extension."""
    return PurePosixPath(SPLIT.sub("", name)).stem


def _tagged(location: str, tag: str | None) -> str:
    return f"{location}:{tag}" if tag else location
