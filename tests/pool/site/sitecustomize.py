"""Loaded into a server's processes, to give it a small machine and its workers faults."""

import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import psutil


def shrink_memory(total):
    def virtual_memory():
        children = psutil.Process().children()
        taken = [child.memory_info() for child in children if "corral.worker" in child.cmdline()]
        return SimpleNamespace(available=total - sum(each.rss - each.shared for each in taken))

    psutil.virtual_memory = virtual_memory


def obey_faults(folder):
    """A file named for a worker's process says what its next turn does first."""
    from corral.worker.compute_lock import ComputeLock

    enter, order = ComputeLock.__enter__, folder / str(os.getpid())

    def enter_with_fault(turn):
        enter(turn)
        if order.exists():
            fault = order.read_text()
            order.unlink()
            if fault == "deadlock":
                time.sleep(600)
            until = time.monotonic() + float(fault)
            while time.monotonic() < until:
                pass

    ComputeLock.__enter__ = enter_with_fault


if "serve" in sys.orig_argv and "TEST_MEMORY" in os.environ:
    shrink_memory(int(os.environ["TEST_MEMORY"]))
if "corral.worker" in sys.orig_argv:
    obey_faults(Path(os.environ["TEST_FAULTS"]))
