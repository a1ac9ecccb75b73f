"""What the names of GGUF files say: which are models, their quantisation and their parts."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from corral.config.sources import stem
from corral.errors import ModelError
from corral.modelinfo.header import SPLIT, part_names

# Four-bit files come first, since a model that is offered as GGUF is often too large for more bits.
_PREFERRED = (
    *("Q4_K_M", "Q4_K", "Q4_K_XL", "Q4_K_S", "Q4_0", "IQ4_XS", "MXFP4"),
    *("Q5_K_M", "Q6_K", "Q8_0", "BF16", "F16", "F32"),
)
# A projector is small and sensitive to rounding, and F16 is the type that every device is fast in.
_PREFERRED_FOR_PROJECTORS = ("F16", "BF16", "F32", "Q8_0")

_NOT_A_MODEL = re.compile(r"mmproj|^imatrix|imatrix$|^ggml-vocab-", re.IGNORECASE)
_DRAFT_HEADS = r"mtp|dflash\d*|dspark|eagle3"
_DRAFT_HEAD_FILE = re.compile(rf"(?:{_DRAFT_HEADS})[-_.]", re.IGNORECASE)
_MTP_HEAD_FILE = re.compile(r"mtp[-_.]", re.IGNORECASE)
# These words often mark a side file, but whole models have them too: `Qwen-27B-MTP` has a head.
_SIDE_WORD = re.compile(
    rf"""(?<![a-z])
    (?: {_DRAFT_HEADS} | nomtp | draft | speculative | vocoder | tokenizer | lora | adapter )
    (?![a-z])""",
    re.IGNORECASE | re.VERBOSE,
)
_ADAPTER_WORD = re.compile(r"(?<![a-z])(?:lora|adapter)(?![a-z])", re.IGNORECASE)
_QUANTISATION = re.compile(
    r"""(?<![A-Z0-9])
    (?:UD-)?
    (?: [IT]?Q\d (?:_(?:\d|[A-Z]{1,3}))* | BF16 | FP?16 | FP?32 | [MN][XV]FP4 (?:_MOE)? )
    (?![A-Z0-9])""",
    re.VERBOSE,
)


def models(names: Iterable[str], tag: str | None = None) -> list[str]:
    """The first file of each model. A side file counts as one only if `tag` is its name."""
    found = _weight_files(names)
    if tag and _names_a_file(tag):
        return found
    found = [name for name in found if not _DRAFT_HEAD_FILE.match(stem(name))]
    least = min(map(_side_file_signs, found), default=0)
    return [name for name in found if _side_file_signs(name) == least]


def adapters(names: Iterable[str], tag: str | None) -> list[str]:
    """The files that may be LoRA adapters. Where some say that they are, the others are not."""
    found = _weight_files(names)
    if tag and _names_a_file(tag):
        return found
    return list(filter(_ADAPTER_WORD.search, found)) or found


def matching(candidates: list[str], tag: str) -> list[str]:
    """The models that a tag means, be it a quantisation or the name of a file."""
    if _names_a_file(tag):
        wanted = f"/{part_names(tag)[0]}".lower()
        return [name for name in candidates if f"/{name}".lower().endswith(wanted)]
    wanted = _canonical(tag.upper())
    return (
        [name for name in candidates if _quantisation(name) == wanted]
        or [name for name in candidates if _quantisation(name) == f"UD-{wanted}"]
        # Some publishers spell a quantisation in a way of their own, such as Q4KM.
        or [name for name in candidates if stem(name).upper().endswith(f"-{wanted}")]
    )


def choose(candidates: list[str], tag: str | None) -> str:
    """The one model that the tag means or, with no tag, the usual choice."""
    if tag:
        found = matching(candidates, tag)
    else:
        usual = (matching(candidates, preferred) for preferred in _PREFERRED)
        found = next(filter(None, usual), _nearest_to_four_bits(candidates))

    if not found:
        offered = sorted({_quantisation(name) or name for name in candidates})
        raise ModelError(f"There is no {tag} file. Choose one of: {', '.join(offered)}.")
    if len(found) > 1:
        raise ModelError(f"Several files fit. Name one after a colon: {', '.join(found)}.")
    return found[0]


def projector(names: Iterable[str], model: str) -> str | None:
    """The `mmproj` file that goes with a model, in the best precision on offer."""
    folder = PurePosixPath(model).parent

    def rank(name: str) -> tuple[bool, bool, int, str]:
        precisions = (*_PREFERRED_FOR_PROJECTORS, _quantisation(name))
        elsewhere = PurePosixPath(name).parent != folder
        return _family(name) != _family(model), elsewhere, precisions.index(precisions[-1]), name

    files = [name for name in names if name.lower().endswith(".gguf")]
    candidates = [
        name
        for name in files
        if "mmproj" in stem(name).lower() and PurePosixPath(name).parent in (folder, folder.parent)
    ]
    return min(_not_for_others(candidates, model, files), key=rank, default=None)


def draft_head(names: Iterable[str], model: str) -> str | None:
    """The `mtp-` file that drafts for a model: the nearest in folder, then in precision."""
    files, folders = _weight_files(names), PurePosixPath(model).parents
    if _MTP_HEAD_FILE.match(stem(model)):
        return None

    def rank(name: str) -> tuple[int, bool, int, str]:
        distance = folders.index(PurePosixPath(name).parent)
        differs = _quantisation(name) != _quantisation(model)
        return distance, differs, abs(bits(name) - bits(model)), name

    candidates = [
        name
        for name in files
        if _MTP_HEAD_FILE.match(stem(name)) and PurePosixPath(name).parent in folders
    ]
    return min(_not_for_others(candidates, model, files), key=rank, default=None)


def _not_for_others(side_files: list[str], model: str, names: list[str]) -> list[str]:
    """Where there are several models, a side file that is named after another one is left out."""
    others = {_family(name) for name in models(names)} - {_family(model), ""}
    return [name for name in side_files if _family(name) not in others]


def _weight_files(names: Iterable[str]) -> list[str]:
    """The first part of each GGUF. One that is offered both whole and split counts once."""
    found: dict[str, str] = {}
    for name in sorted(names, key=lambda name: (len(part_names(name)), name)):
        if _names_a_file(name) and not _NOT_A_MODEL.search(stem(name)):
            found.setdefault(SPLIT.sub("", name), part_names(name)[0])
    return sorted(found.values())


def _names_a_file(text: str) -> bool:
    return text.lower().endswith(".gguf")


def _side_file_signs(name: str) -> int:
    return len(_SIDE_WORD.findall(name))


def _nearest_to_four_bits(candidates: list[str]) -> list[str]:
    """Pick among the quantisations of one model. Files of different models are all returned."""
    quantisations = [_quantisation(name) or "" for name in candidates]
    if len(set(map(_family, candidates))) > 1 or not all(quantisations):
        return candidates

    def distance(quantisation: str) -> tuple[int, int, str]:
        width = bits(quantisation)
        return abs(width - 4), -width, quantisation

    return matching(candidates, min(quantisations, key=distance, default=""))


def _family(name: str) -> str:
    """What is left of a name without its quantisation, punctuation and side file's mark."""
    return re.sub(r"MMPROJ|^MTP|[\W_]", "", _QUANTISATION.sub("", stem(name).upper()))


def _quantisation(name: str) -> str | None:
    # The last match counts, since a model may be named after the type that it was made from.
    found = _QUANTISATION.findall(name.upper())
    return _canonical(found[-1]) if found else None


def bits(name: str) -> int:
    """The bits of each weight, or 0 if the name does not say."""
    return int(re.findall(r"\d+", _quantisation(name) or "0")[0])


def _canonical(quantisation: str) -> str:
    return quantisation.replace("FP16", "F16").replace("FP32", "F32").removesuffix("_MOE")
