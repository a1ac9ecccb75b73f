"""Starting llama.cpp, reading errors from its log, and making the calls that the binding lacks."""

import ctypes
import functools
import logging
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import llama_cpp
from llama_cpp import llama_cpp as binding

from corral.errors import CorralError, ModelError

_ERROR_LEVEL = 4

_log = logging.getLogger("corral.backends.llama")
_first_error = threading.local()
"""Its `line` is the first error of the call that this thread is making."""
_listeners: list[list[str]] = []


@functools.cache
def start() -> None:
    """Every use of llama.cpp begins with this."""
    llama_cpp.llama_log_set(log_callback, ctypes.c_void_p())
    # A build that picks its instruction set at run time has its back ends as separate libraries.
    # llama.cpp would look for those beside Python and in the current folder, not beside itself.
    if not declare("ggml_backend_reg_count", ctypes.c_size_t)():
        load_all = declare("ggml_backend_load_all_from_path", None, ctypes.c_char_p)
        load_all(os.fsencode(binding._base_path))
    llama_cpp.llama_backend_init()


def version() -> str:
    return f"{llama_cpp.__version__} {llama_cpp.llama_version().decode()}"


@contextmanager
def logged() -> Iterator[list[str]]:
    """Collect the lines that llama.cpp logs meanwhile. It reports some facts in no other way."""
    _listeners.append(lines := list[str]())
    try:
        yield lines
    finally:
        _listeners.pop()


def create(failure: str, function: Callable[..., Any], *args: object) -> Any:
    """Call a function that returns a handle. For NULL, raise `failure` with the logged cause."""
    forget_errors()
    if not (handle := function(*args)):
        raise ModelError(f"{failure}: {last_error()}")
    return handle


def call(failure: str, function: Callable[..., Any], *args: object) -> None:
    """Call a function that returns 0 or a status, which `{}` in `failure` stands for."""
    forget_errors()
    if status := function(*args):
        raise CorralError(f"{failure.format(status)}: {last_error()}")


def forget_errors() -> None:
    """This comes before each call that may fail, since calls that succeed log errors too."""
    _first_error.line = ""


def last_error() -> str:
    """Why this thread's call failed: the first error that it has logged since `forget_errors`."""
    line: str = getattr(_first_error, "line", "")
    forget_errors()
    return line.split(": ", 1)[-1] or "llama.cpp gave no reason"


def declare(name: str, result: type | None, *arguments: type) -> Callable[..., Any]:
    """A function of ggml, found through libllama, which links to it."""
    return ctypes.CFUNCTYPE(result, *arguments)((name, binding._lib))


def declare_for_cpu(name: str, result: type | None, *arguments: type) -> Callable[..., Any]:
    """A function of the CPU back end, which libllama does not link to in every build."""
    handle, text = ctypes.c_void_p, ctypes.c_char_p
    backend = declare("ggml_backend_reg_by_name", handle, text)(b"CPU")
    find = declare("ggml_backend_reg_get_proc_address", handle, handle, text)
    return ctypes.CFUNCTYPE(result, *arguments)(find(backend, name.encode()))


def _on_log(level: int, text: bytes, _: ctypes.c_void_p) -> None:
    line = text.decode(errors="replace").strip()
    _log.debug("%s", line)
    for lines in _listeners:
        lines.append(line)
    if level == _ERROR_LEVEL and not getattr(_first_error, "line", ""):
        _first_error.line = line


log_callback = llama_cpp.llama_log_callback(_on_log)
