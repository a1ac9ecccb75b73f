"""Starting llama.cpp, reading errors from its log, and making the calls that the binding lacks."""

import ctypes
import functools
import logging
import os
import re
import threading
from collections.abc import Callable
from typing import Any

import llama_cpp
from llama_cpp import llama_cpp as binding

from corral.errors import CorralError, ModelError

COMMIT = "f5e6915"
"""The llama.cpp whose structures corral mirrors. It goes with the pin of llama-cpp-python."""

_ERROR_LEVEL = 4
_MOST_ERRORS = 16
_NO_MEMORY = re.compile(r"(failed|unable) to allocate|(out of|insufficient) memory", re.IGNORECASE)
_DEVICE_FAILED = re.compile(r"command buffer \d+ failed|backend is in error state")

_log = logging.getLogger("corral.backends.llama")


class OutOfMemory(ModelError):
    """llama.cpp could not allocate a buffer. A smaller one may succeed."""


class DeviceFailed(BaseException):
    """A GPU has failed its work, and its context is of no more use.

    It is no `Exception`, so that it ends the worker, and is not taken for one job's failure.
    """


class _Errors(threading.local):
    """The errors that llama.cpp has logged in the call that this thread is making."""

    def __init__(self) -> None:
        self.lines: list[str] = []


_errors = _Errors()


@functools.cache
def start() -> None:
    """Every use of llama.cpp begins with this."""
    llama_cpp.llama_log_set(log_callback, ctypes.c_void_p())
    forget_errors()
    # A build that picks its instruction set at run time has its back ends as separate libraries.
    # llama.cpp would look for those beside Python and in the current folder, not beside itself.
    if not declare("ggml_backend_reg_count", ctypes.c_size_t)():
        load_all = declare("ggml_backend_load_all_from_path", None, ctypes.c_char_p)
        load_all(os.fsencode(binding._base_path))
    llama_cpp.llama_backend_init()
    for line in _errors.lines:  # A back end that fails is left out, with nothing else to show it.
        _log.warning("llama.cpp cannot use a device: %s", line)


def commit() -> str | None:
    """The commit of this build. One that was made without git does not know it."""
    stated: str = declare("ggml_commit", ctypes.c_char_p)().decode()
    return None if stated == "unknown" else stated


def version() -> str:
    return f"{llama_cpp.__version__} {llama_cpp.llama_version().decode()}"


def create(failure: str, function: Callable[..., Any], *args: object) -> Any:
    """Call a function that returns a handle. For NULL, raise `failure` with the logged cause."""
    forget_errors()
    if not (handle := function(*args)):
        raise _error(failure, ModelError)
    return handle


def call(failure: str, function: Callable[..., Any], *args: object) -> None:
    """Call a function that returns 0 or a status, which `{}` in `failure` stands for."""
    forget_errors()
    status = function(*args)
    check_device()
    if status:
        raise _error(failure.format(status), CorralError)


def check_device() -> None:
    """Metal reports that its work failed only in the log, and only once that work is awaited.

    The results are then those of an earlier call, and every later call fails.
    """
    if any(map(_DEVICE_FAILED.search, _errors.lines)):
        raise DeviceFailed("; ".join(_errors.lines))


def _error(failure: str, usual: type[CorralError]) -> CorralError:
    kind = OutOfMemory if any(map(_NO_MEMORY.search, _errors.lines)) else usual
    return kind(f"{failure}: {last_error()}")


def forget_errors() -> None:
    """This comes before each call that may fail, since calls that succeed log errors too."""
    _errors.lines.clear()


def last_error() -> str:
    """Why this thread's call failed: the first error that it has logged since `forget_errors`."""
    line = next(iter(_errors.lines), "")
    forget_errors()
    return line.split(": ", 1)[-1] or "llama.cpp gave no reason"


def declare(name: str, result: type | None, *arguments: type) -> Callable[..., Any]:
    """A function of ggml, found through libllama, which links to it."""
    return ctypes.CFUNCTYPE(result, *arguments)((name, binding._lib))


def declare_for(
    backend: str, name: str, result: type | None, *arguments: type
) -> Callable[..., Any] | None:
    """A back end's function, which libllama may not link to. None if there is no such back end."""
    handle, text = ctypes.c_void_p, ctypes.c_char_p
    found = declare("ggml_backend_reg_by_name", handle, text)(backend.encode())
    find = declare("ggml_backend_reg_get_proc_address", handle, handle, text)
    return ctypes.CFUNCTYPE(result, *arguments)(find(found, name.encode())) if found else None


def declare_for_cpu(name: str, result: type | None, *arguments: type) -> Callable[..., Any]:
    function = declare_for("CPU", name, result, *arguments)
    assert function is not None
    return function


def _on_log(level: int, text: bytes, _: ctypes.c_void_p) -> None:
    line = text.decode(errors="replace").strip()
    _log.debug("%s", line)
    if level == _ERROR_LEVEL and len(_errors.lines) < _MOST_ERRORS:
        _errors.lines.append(line)


log_callback = llama_cpp.llama_log_callback(_on_log)
