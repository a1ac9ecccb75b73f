"""What a saved state depends on, beside its tokens."""

import hashlib
from pathlib import Path

from corral.gguf_header import part_names
from corral.llama.runtime import version
from corral.protocol import Load

_SAMPLE_BYTES = 2**20


def fingerprint(spec: Load) -> str:
    """A file that was merely touched gets a new one, which costs only its saved states."""
    first = Path(spec.path)
    parts = map(first.with_name, part_names(first.name))
    files = [*parts, *map(Path, filter(None, [spec.projector, *spec.adapters]))]
    settings = (
        *(spec.cache_type_k, spec.cache_type_v, spec.flash_attn_type, spec.swa_full),
        *(spec.rope_freq_base, spec.rope_freq_scale, spec.image_min_tokens, spec.image_max_tokens),
    )
    digest = hashlib.sha256(repr((version(), spec.lib_variant, settings)).encode())
    for path in files:
        status = path.stat()
        with path.open("rb") as file:
            file.seek(max(status.st_size - _SAMPLE_BYTES, 0))
            digest.update(repr((status.st_size, status.st_mtime_ns)).encode() + file.read())
    return digest.hexdigest()
