"""Reading from a model's file how it answers typed questions."""

from collections.abc import Iterable
from itertools import islice, product
from string import ascii_lowercase, ascii_uppercase

from corral.errors import ModelError
from corral.modelinfo.header import Header
from corral.protocol import Deciding
from corral.worker.prepare.tokenizer import Tokenizer

_WITH_HEADS = ("kev", "laya", "clef", "vllm-decision2", "lfm2-d1-omni", "openbmb-minicpm-ocr-jev")
_CODES = (*ascii_uppercase, *map("".join, product(ascii_uppercase, repeat=2)))
_MOST_CODES = 255


def refuse_special_head(header: Header) -> None:
    if (kind := header.own("decision.type")) in _WITH_HEADS:
        raise ModelError(
            f"This is a decision model of type {kind}, which answers through a head of its own. "
            "corral runs those that answer with labels, and any instruct model."
        )


def read_deciding(header: Header, tokenizer: Tokenizer) -> Deciding:
    kind = header.own("decision.type")

    def spellings(label: str) -> list[list[int]]:
        if kind:
            return [tokenizer.encode(label, parse_special=False)]
        # An instruct model's label follows a colon, so it is likeliest to begin with a space.
        return [tokenizer.encode_exactly(text.encode()) for text in (f" {label}", label)]

    def single_tokens(labels: Iterable[str]) -> dict[str, int]:
        found = ((label, [s for s in spellings(label) if len(s) == 1]) for label in labels)
        return dict(islice(((label, s[0][0]) for label, s in found if s), _MOST_CODES))

    if not kind:
        return Deciding(labels=single_tokens(_CODES) | single_tokens(("Yes", "No")))
    if not (template := header.chat_template("systemone")):
        raise ModelError(f"This decision model of type {kind} lacks its `systemone` template.")
    return Deciding(
        labels=single_tokens(ascii_uppercase + ascii_lowercase if kind == "openjev" else _CODES),
        kind=str(kind),
        template=template,
        temperatures=_temperatures(header),
    )


def _temperatures(header: Header) -> dict[str, float]:
    prefix, temperatures = f"{header.architecture}.decision.temperature.", {}
    stated = {k.removeprefix(prefix): v for k, v in header.metadata.items() if k.startswith(prefix)}
    for name, value in stated.items():
        if not isinstance(value, int | float) or value <= 0:
            raise ModelError(f"The file's decision.temperature.{name} is {value}, not above 0.")
        temperatures[name] = float(value)
    return temperatures
