"""Answering the flags that `serve` does not have, which are most often llama-server's."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from pydantic import ValidationError

from corral.config.model import ModelSettings
from corral.config.peers import advice_for, setting_for
from corral.config.settings import Settings
from corral.config.spelling import meant

_FLAG = re.compile(r"--?[A-Za-z]")
_SWITCHES = {"on": True, "true": True, "1": True, "off": False, "false": False, "0": False}
_OTHER_WORDS = {("n_gpu_layers", "all"): "-1", ("devices", "none"): "CPU"}


def advice_on_flags(arguments: Sequence[str], own: Mapping[str, bool]) -> str | None:
    """A line for each unknown flag. `own` says of each of `serve`'s whether it takes a value."""
    unknown = list(_unknown_flags(arguments, own))
    if not unknown:
        return None
    lines = [f"  {flag}: {_advice(flag, value, own)}" for flag, value in unknown]
    if any("for the model" in line for line in lines):
        lines.append("A model's settings go under [models.NAME], in the file that --config names.")
    return "\n".join(["`corral serve` does not have these options.", *lines])


def _unknown_flags(
    arguments: Sequence[str], own: Mapping[str, bool]
) -> Iterator[tuple[str, str | None]]:
    rest = list(arguments)
    while rest and rest[0] != "--":
        flag, _, attached = rest.pop(0).partition("=")
        if flag in own:
            del rest[: own[flag] and not attached]
        elif _FLAG.match(flag):
            following = rest[0] if rest and not _FLAG.match(rest[0]) else None
            yield flag, attached or following


def _advice(flag: str, value: str | None, own: Mapping[str, bool]) -> str:
    flag = flag.replace("_", "-")
    names = {*Settings.model_fields, *ModelSettings.model_fields} - {"models", "keys", "source"}
    if not (found := setting_for(flag, sorted(names))):
        likely = meant(flag, own)
        unknown = f"Did you mean {likely}?" if likely else "corral has no such setting."
        return advice_for(flag) or unknown
    setting, implied = found
    option = f"--{setting.replace('_', '-')}"
    if option in own:
        return f"Use {option} {implied}." if implied else f"Use {option}."
    if setting in Settings.model_fields:
        variable = f"CORRAL_{setting.upper()}" + (f"={implied}" if implied else "")
        return f"Set {variable}, or {setting} in the config file."
    written = _in_toml(setting, implied or value)
    return (
        f"Set {setting} = {written} for the model." if written else f"Set {setting} for the model."
    )


def _in_toml(setting: str, value: str | None) -> str | None:
    """The first reading of a flag's value that the setting accepts, as the config file has it."""
    for reading in _readings(setting, value or ""):
        with suppress(ValidationError):
            ModelSettings.model_validate({"source": "", setting: reading})
            return json.dumps(reading, ensure_ascii=False, separators=(", ", " = "))
    return None


def _readings(setting: str, value: str) -> Iterator[object]:
    """What the value may mean, the likeliest first."""
    value = _OTHER_WORDS.get((setting, value), value)
    if setting == "cache_ram":
        value += "MiB"  # A bare number would be bytes here.
    elif setting == "cpu_mask" and "-" not in value:
        value = f"0x{value.removeprefix('0x')}"  # A bare number would be one core here.
    elif setting == "chat_template" and re.fullmatch(r"[\w-]*", value):
        return  # It names one of llama.cpp's built-in templates, which corral does not use.
    items = re.split(r"[,;]", value)
    for text in (value, f"[{','.join(items)}]"):
        with suppress(ValueError):
            yield json.loads(text)
    if value in _SWITCHES:
        yield _SWITCHES[value]
    if value:
        yield from (value, items)
    if not value or "/" in value or value.endswith(".gguf"):
        yield from (True, "on")  # A switch has no value, so what follows it may be the model.
