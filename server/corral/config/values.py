"""Reading the values of settings as operators write them."""

from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, ByteSize

from corral.config.sources import absolute_path
from corral.errors import ConfigError

_SMALLEST_CACHE_BYTES = 2**20
_LARGEST_TEMPLATE_BYTES = 2**20


def lower_case(value: object) -> object:
    """Accept any letter case in a setting that is a keyword, or a list of keywords."""
    if isinstance(value, list):
        return [lower_case(each) for each in value]
    return value.lower() if isinstance(value, str) else value


def split_commas(value: object) -> object:
    """An environment variable gives a list as one string, with commas between the items."""
    return [part.strip() for part in value.split(",")] if isinstance(value, str) else value


def _large_enough(size: ByteSize) -> ByteSize:
    # llama-server counts these sizes in MiB, and its users write a bare number.
    if 0 < size < _SMALLEST_CACHE_BYTES:
        raise ValueError(f'{size:d} bytes hold nothing. Write a unit, as in "512MiB", or 0 for off')
    return size


CacheSize = Annotated[ByteSize, AfterValidator(_large_enough)]


def _refuse_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    return value


NOT_BOOLEAN = BeforeValidator(_refuse_boolean)
"""A number that may come as text cannot be strict, and pydantic would then read `true` as 1."""


def read_chat_template(value: str, folder: Path) -> str:
    """`value` is Jinja text, or the path from `folder` of a file that holds some."""
    if _is_jinja(value):
        return value
    path = absolute_path(value, folder)
    try:
        if not path.is_file():
            raise ConfigError(f"It is not Jinja text, and there is no file {path}.")
        if path.suffix.lower() == ".json" or path.stat().st_size > _LARGEST_TEMPLATE_BYTES:
            raise ConfigError(f"{path} is not a file of Jinja text alone, of up to 1 MiB.")
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not text in UTF-8. Save it in that encoding.") from None
    if not _is_jinja(text):
        raise ConfigError(f"{path} holds no Jinja template in UTF-8.")
    return text


def _is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text
