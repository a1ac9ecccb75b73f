"""The version of an SQLite file's format."""

import sqlite3


def format_version(connection: sqlite3.Connection, newest: int) -> int:
    """It is 0 for a new file. Raises for a format that a later release has written."""
    version: int = connection.execute("PRAGMA user_version").fetchone()[0]
    if version > newest:
        raise sqlite3.DatabaseError(
            f"a newer corral wrote the file, in format {version}, and this one reads {newest}"
        )
    return version
