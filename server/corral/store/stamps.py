"""Telling that a file has changed, without reading it."""

from pathlib import Path
from typing import NamedTuple


class Stamp(NamedTuple):
    path: Path
    inode: tuple[int, int] | None = None
    """The numbers of the device and the inode, or None if the path leads to no file."""
    size: int = 0
    modified: int = 0
    changed: int = 0
    """The ctime, which also moves when a copy keeps the size and the modification time."""

    def was_written_since(self, earlier: "Stamp") -> bool:
        """Whether the same file has other bytes, as after `cp`, where `mv` brings another file."""
        same_file = self.inode == earlier.inode
        return same_file and (self.size, self.modified) != (earlier.size, earlier.modified)


def stamp_of(path: Path) -> Stamp:
    try:
        status = path.stat()
    except OSError:
        return Stamp(path)
    inode = status.st_dev, status.st_ino
    return Stamp(path, inode, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
