"""What the names of GGUF files say: which are models, their quantisation and their parts."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from corral.errors import ModelError
from corral.gguf_header import SPLIT, part_names

# Four-bit files first: a repository of GGUF files is often of a model too large for anything else.
_PREFERRED = (
    *("Q4_K_M", "Q4_K", "Q4_K_XL", "Q4_K_S", "Q4_0", "IQ4_XS", "MXFP4"),
    *("Q5_K_M", "Q6_K", "Q8_0", "BF16", "F16", "F32"),
)
# A projector is small and sensitive to rounding, and F16 is the type that every device is fast in.
_PREFERRED_FOR_PROJECTORS = ("F16", "BF16", "F32", "Q8_0")

_NOT_A_MODEL = re.compile(r"mmproj|^imatrix|imatrix$", re.IGNORECASE)
_QUANTISATION = re.compile(
    r"""(?<![A-Z0-9])
    (?:UD-)?
    (?: [IT]?Q\d (?:_(?:\d|[A-Z]{1,3}))* | BF16 | FP?16 | FP?32 | [MN][XV]FP4 (?:_MOE)? )
    (?![A-Z0-9])""",
    re.VERBOSE,
)


def stem(name: str) -> str:
    """The file's name without its folder, part number and extension."""
    return PurePosixPath(SPLIT.sub("", name)).stem


def models(names: Iterable[str]) -> list[str]:
    """The first file of each model. One that is offered both whole and split counts once."""
    found: dict[str, str] = {}
    for name in sorted(names, key=lambda name: (len(part_names(name)), name)):
        if name.lower().endswith(".gguf") and not _NOT_A_MODEL.search(stem(name)):
            found.setdefault(SPLIT.sub("", name), part_names(name)[0])
    return sorted(found.values())


def matching(candidates: list[str], tag: str) -> list[str]:
    """The models that a tag means, be it a quantisation or the name of a file."""
    if tag.lower().endswith(".gguf"):
        wanted = f"/{part_names(tag)[0]}".lower()
        return [name for name in candidates if f"/{name}".lower().endswith(wanted)]
    wanted = _canonical(tag.upper())
    exact = [name for name in candidates if _quantisation(name) == wanted]
    return exact or [name for name in candidates if _quantisation(name) == f"UD-{wanted}"]


def choose(candidates: list[str], tag: str | None) -> str:
    """The one model that the tag means or, with no tag, the usual choice."""
    if tag:
        found = matching(candidates, tag)
    else:
        usual = (matching(candidates, preferred) for preferred in _PREFERRED)
        found = next(filter(None, usual), candidates)

    if not found:
        offered = sorted({_quantisation(name) or name for name in candidates})
        raise ModelError(f"There is no {tag} file. Choose one of: {', '.join(offered)}.")
    if len(found) > 1:
        raise ModelError(f"Several files fit. Name one after a colon: {', '.join(found)}.")
    return found[0]


def projector(names: Iterable[str], model: str) -> str | None:
    """The `mmproj` file that goes with a model, in the best precision on offer."""
    folder = PurePosixPath(model).parent

    def misfit(name: str) -> tuple[bool, bool, int, str]:
        precisions = (*_PREFERRED_FOR_PROJECTORS, _quantisation(name))
        elsewhere = PurePosixPath(name).parent != folder
        return _family(name) != _family(model), elsewhere, precisions.index(precisions[-1]), name

    files = [name for name in names if name.lower().endswith(".gguf")]
    candidates = [
        name
        for name in files
        if "mmproj" in stem(name).lower() and PurePosixPath(name).parent in (folder, folder.parent)
    ]
    # Among several models, one that is named after another is not this one's.
    others = {_family(name) for name in models(files)} - {_family(model), ""}
    return min(
        (name for name in candidates if _family(name) not in others), key=misfit, default=None
    )


def _family(name: str) -> str:
    """What is left of a name without its quantisation, its punctuation and `mmproj`."""
    return re.sub(r"MMPROJ|[\W_]", "", _QUANTISATION.sub("", stem(name).upper()))


def _quantisation(name: str) -> str | None:
    # The last, since a model may be named after the type that it was made from.
    found = _QUANTISATION.findall(name.upper())
    return _canonical(found[-1]) if found else None


def _canonical(quantisation: str) -> str:
    return quantisation.replace("FP16", "F16").replace("FP32", "F32").removesuffix("_MOE")
