"""Checking the operating system, the CPU and the memory."""

import platform
import sys
from importlib.metadata import version
from pathlib import Path

import psutil

from corral import system
from corral.cli.doctor.report import Report
from corral.cli.output import size
from corral.install.gpus import tool_output

_SAMPLE_SECONDS = 0.3
_LEAST_FREE_BYTES = 2**30


def check_system(report: Report) -> None:
    checkout = Path(sys.prefix).parent
    git = ("-C", str(checkout), "describe", "--always", "--dirty")
    commit = tool_output("git", *git) if (checkout / "server/corral").exists() else ""
    report.fact("corral", version("corral"), commit)
    report.fact("System", platform.platform(), f"Python {platform.python_version()}")
    if system.is_emulated():
        report.problem(
            "This Python is for Intel Macs, and runs slowly under Rosetta. Install one for Apple "
            "silicon, delete .venv, and run scripts/setup."
        )


def check_cpu(report: Report) -> None:
    allowed, threads, nodes = system.allowed_cores(), system.core_count(), len(system.numa_nodes())
    report.fact(
        "CPU",
        system.cpu_name(),
        f"{psutil.cpu_count(logical=False)} cores",
        f"{len(allowed)} of {psutil.cpu_count()} hardware threads allowed",
        nodes > 1 and f"{nodes} NUMA nodes",
        f"computes on {threads}",
    )
    busy = psutil.cpu_percent(_SAMPLE_SECONDS, percpu=True)
    taken = sum(share for core, share in enumerate(busy) if core in allowed) / 100
    if taken > max(threads / 2, 0.75):
        report.problem(
            f"Programs are keeping {taken:.1f} cores busy. Unless that is corral itself, models on "
            "the CPU are slower meanwhile."
        )
    if _is_on_battery():
        report.problem("The machine runs on its battery, which usually slows the CPU and the GPU.")


def _is_on_battery() -> bool:
    try:
        battery = psutil.sensors_battery()
    except OSError:  # Some containers have no /sys/class/power_supply.
        return False
    return battery is not None and battery.power_plugged is False


def check_memory(report: Report) -> None:
    total, free = psutil.virtual_memory().total, system.free_memory()
    swapped = psutil.swap_memory().used
    report.fact("Memory", size(total), f"{size(free)} free", swapped and f"{size(swapped)} swapped")
    if free < _LEAST_FREE_BYTES:
        report.problem(
            f"Only {size(free)} of memory is free. Close other programs, or give the container or "
            "virtual machine more."
        )
