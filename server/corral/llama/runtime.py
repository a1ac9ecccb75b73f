"""Starting llama.cpp, hearing its log, and reaching the calls that the binding leaves out."""

import ctypes
import functools
import logging
from collections.abc import Callable
from typing import Any

import llama_cpp
from llama_cpp import llama_cpp as binding

_ERROR_LEVEL = 4

_log = logging.getLogger("corral.llama")
_errors: list[str] = []


@functools.cache
def start() -> None:
    llama_cpp.llama_log_set(_log_callback, ctypes.c_void_p())
    llama_cpp.llama_backend_init()


def last_error() -> str:
    """Why the call that just failed did so: the first error logged since this was last asked."""
    cause = _errors[0].split(": ", 1)[-1] if _errors else "llama.cpp gave no reason"
    _errors.clear()
    return cause


def declare(name: str, result: type | None, *arguments: type) -> Callable[..., Any]:
    """A function of ggml, found through libllama, which links to it."""
    return ctypes.CFUNCTYPE(result, *arguments)((name, binding._lib))


def _on_log(level: int, text: bytes, _: ctypes.c_void_p) -> None:
    line = text.decode(errors="replace").strip()
    _log.debug("%s", line)
    if level == _ERROR_LEVEL:
        _errors.append(line)


_log_callback = llama_cpp.llama_log_callback(_on_log)
