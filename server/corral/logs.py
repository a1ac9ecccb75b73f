"""The log on standard error, as plain lines or as JSON."""

import json
import logging
import os
from datetime import UTC, datetime

_FORMAT_VARIABLE = "CORRAL_LOG_FORMAT"


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry)


def start_logging(level: str, log_format: str | None = None) -> None:
    """A child process gives no format, and takes its parent's from the environment."""
    if log_format:
        os.environ[_FORMAT_VARIABLE] = log_format
    handler = logging.StreamHandler()
    if os.environ.get(_FORMAT_VARIABLE) == "json":
        handler.setFormatter(_JsonFormatter())
    logging.basicConfig(format="%(message)s", level=level.upper(), handlers=[handler])
    logging.captureWarnings(True)
