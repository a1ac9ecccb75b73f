"""Finding a Piper voice among files: `NAME.onnx`, with `NAME.onnx.json` beside it."""

from collections.abc import Collection
from difflib import get_close_matches
from pathlib import PurePosixPath

from corral.errors import ModelError

_MOST_OFFERED = 8


def voice_files(names: Collection[str], tag: str | None) -> list[str] | None:
    """The network and the config of the voice that the tag picks, or None if there is no voice."""
    networks = (name for name in sorted(names) if name.endswith(".onnx"))
    voices = {PurePosixPath(name).stem: name for name in networks if f"{name}.json" in names}
    if not voices:
        return None
    wanted = (tag or "").removesuffix(".onnx").lower()
    found = [path for name, path in voices.items() if wanted in ("", name.lower())]
    if len(found) == 1:
        return [found[0], f"{found[0]}.json"]
    offered = get_close_matches(tag or "", voices, _MOST_OFFERED) or list(voices)[:_MOST_OFFERED]
    problem = f"There is no voice {tag}" if tag else f"There are {len(voices)} voices"
    raise ModelError(f"{problem}. Name one after a colon, such as: {', '.join(offered)}.")
