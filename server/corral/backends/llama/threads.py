"""Pinning each of a context's threads to a core of its own."""

import ctypes
from collections.abc import Collection
from ctypes import c_bool, c_int, c_uint32, c_void_p

import llama_cpp

from corral.backends.llama.runtime import declare, declare_for_cpu
from corral.system import best_cores

_MOST_CORES = 512


class _Parameters(ctypes.Structure):
    _fields_ = (
        ("cpumask", c_bool * _MOST_CORES),
        ("n_threads", c_int),
        ("prio", c_int),
        ("poll", c_uint32),
        ("strict_cpu", c_bool),
        ("paused", c_bool),
    )


def pin_threads(context: llama_cpp.llama_context_p, cores: Collection[int], threads: int) -> None:
    """The pool of threads that this makes is never freed. macOS ignores its mask."""
    chosen = best_cores(cores, threads)
    mask = (c_bool * _MOST_CORES)(*(core in chosen for core in range(_MOST_CORES)))
    parameters = _Parameters(mask, threads, prio=0, poll=50, strict_cpu=True, paused=False)
    new_pool = declare_for_cpu("ggml_threadpool_new", c_void_p, ctypes.POINTER(_Parameters))
    attach = declare("llama_attach_threadpool", None, c_void_p, c_void_p, c_void_p)
    attach(context, new_pool(ctypes.byref(parameters)), None)
