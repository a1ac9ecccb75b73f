"""Checking the settings and the models that they name, without repeating any text of the user's."""

import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from pydantic import BaseModel

from corral import system
from corral.cli.doctor.report import Report
from corral.cli.output import size
from corral.config.model import ModelSettings
from corral.config.settings import Settings
from corral.config.tables import by_worker
from corral.errors import ConfigError, ModelError
from corral.pool.eviction import Needs
from corral.pool.files import ModelFiles
from corral.protocol import Device, Summary

_LEAST_DISK_BYTES = 2 * 2**30
_PUBLIC_SETTINGS = {
    *("devices", "cpu_mask", "cpu_kernels", "split_mode", "tensor_split"),
    *("cache_type_k", "cache_type_v", "flash_attn_type", "pooling_type", "log_level"),
}
"""The settings whose values are shown though they are not numbers. Any other may be a secret."""


def check_home(report: Report, home: Path) -> None:
    existing = next(folder for folder in (home, *home.absolute().parents) if folder.exists())
    free = shutil.disk_usage(existing).free
    report.fact("Home folder", home, f"{size(free)} free")
    if not os.access(existing, os.W_OK | os.X_OK):
        report.problem(f"{home} is not writable, so no model can be stored. Set CORRAL_HOME.")
    elif free < _LEAST_DISK_BYTES:
        report.problem(f"The disk of {home} is nearly full. Free some space, or set CORRAL_HOME.")


def check_server(report: Report, settings: Settings) -> None:
    report.fact("Settings", *_chosen(settings, but={"models", "home"}))
    try:
        settings.check_guarded()
    except ConfigError:
        report.problem(
            "The host is not loopback and there is no API key, so corral will not start."
        )


def check_models(report: Report, settings: Settings, devices: Sequence[Device]) -> None:
    pinned, on_gpus = 0, sum(each.free_memory for each in devices if each.kind == "gpu")
    for tables in by_worker(settings.models).values():
        (name, model), *others = tables.items()
        summary, about = _summary(report, name, model, settings.home)
        report.fact(f"Model {name}", about, *_chosen(model, but={"source"}))
        for other, table in others:
            report.fact(f"Model {other}", f"loaded with {name}", *_chosen(table, but={"source"}))
        needed = Needs.of(model, summary).least if summary else 0
        free = system.free_memory() + (0 if model.cpu_only else on_gpus) - pinned
        if needed > free:
            beside = " beside the pinned models before it" if pinned else ""
            report.problem(
                f"{name} needs {size(needed)}, and {size(free)} is free{beside}. That does not "
                "count what a running corral holds."
            )
        elif any(table.is_pinned for table in tables.values()):
            pinned += needed
        _check_threads(report, name, model)


def _summary(
    report: Report, name: str, model: ModelSettings, home: Path
) -> tuple[Summary | None, str]:
    try:
        if not (files := ModelFiles.find(model, home)):
            return None, "not on this machine"
        summary = files.summary(model)
    except (ModelError, OSError):  # The message names the file.
        report.problem(f"The files of {name} cannot be read. `corral show {name}` says why.")
        return None, "unreadable"
    return summary, f"{summary.architecture} {summary.weight_type}, {size(summary.size)}"


def _check_threads(report: Report, name: str, model: ModelSettings) -> None:
    if missing := set(model.cpu_mask).difference(system.allowed_cores()):
        report.problem(f"{name}'s cpu_mask names core {min(missing)}, which corral may not use.")
        return
    cores = system.core_count(model.cpu_mask)
    threads = (model.n_threads or 0) * (model.replicas or 1)
    if threads > cores:
        report.problem(
            f"{name} has {threads} threads for {cores} performance cores, which is usually slower "
            "than one for each. Remove n_threads."
        )


def _chosen(settings: BaseModel, but: set[str]) -> Iterator[str]:
    for name in settings.model_dump(exclude=but, exclude_defaults=True):
        value = getattr(settings, name)
        is_public = isinstance(value, int | float) or name in _PUBLIC_SETTINGS
        yield f"{name}={value}" if is_public else f"{name} is set"
