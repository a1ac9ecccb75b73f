"""What a saved state depends on, beside its tokens."""

import hashlib
from pathlib import Path

from corral.backends.llama import runtime
from corral.engine.cache.state_file import Origin
from corral.modelinfo.header import part_names
from corral.protocol import Load

_SAMPLE_BYTES = 2**20
_LATER_SETTINGS = (
    *("rope_scaling", "yarn_orig_ctx", "yarn_ext_factor", "yarn_attn_factor"),
    *("yarn_beta_fast", "yarn_beta_slow", "override_kv"),
)
_FIRST_VERSION = "0.3.38 1.0.0-dev"
"""The llama.cpp of corral's first state files, which identify a model only by the fingerprint."""


def origin_of(spec: Load) -> Origin:
    """A file that was merely touched changes the fingerprint, but is still the same model."""
    first = Path(spec.path)
    parts = map(first.with_name, part_names(first.name))
    files = [*parts, *map(Path, filter(None, [spec.projector, *spec.adapters]))]
    settings: tuple[object, ...] = (
        # `True` was once a setting, and the fingerprints in state files include it.
        *(spec.cache_type_k, spec.cache_type_v, spec.flash_attn_type, True),
        *(spec.rope_freq_base, spec.rope_freq_scale, spec.image_min_tokens, spec.image_max_tokens),
    )
    # The later settings count only where they are set, so that earlier state files stay in use.
    later = [(name, getattr(spec, name)) for name in _LATER_SETTINGS]
    settings += tuple(each for each in later if each[1] not in (None, {}))
    present, earliest = (
        hashlib.sha256(repr((version, spec.lib_variant, settings)).encode())
        for version in (runtime.version(), _FIRST_VERSION)
    )
    model = hashlib.sha256()
    for path in files:
        status = path.stat()
        with path.open("rb") as file:
            head = file.read(_SAMPLE_BYTES)
            file.seek(max(status.st_size - _SAMPLE_BYTES, 0))
            tail = file.read()
        model.update(repr(status.st_size).encode() + head + tail)
        for digest in (present, earliest):
            digest.update(repr((status.st_size, status.st_mtime_ns)).encode() + tail)
    return Origin(present.hexdigest(), model.hexdigest(), earliest.hexdigest())
