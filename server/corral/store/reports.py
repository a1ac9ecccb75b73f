"""What the store's child process tells its parent while it works."""

import msgspec


class Report(msgspec.Struct):
    """How far a download or an import is, or only a remark. It is sent as one line of JSON."""

    title: str
    done_bytes: int = 0
    total_bytes: int | None = None


class Preview(msgspec.Struct):
    """What a pull would fetch. A size is None if the hub does not list it."""

    files: list[str]
    download_bytes: int | None
    weight_bytes: int | None
    """It is an estimate if the model is imported."""
    is_imported: bool = False


def read_report(line: bytes) -> Report | None:
    """None if the line is the child's answer instead."""
    try:
        return msgspec.json.decode(line, type=Report)
    except msgspec.DecodeError:
        return None
