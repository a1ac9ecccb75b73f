"""Programs that answer as the GPU vendors' tools do, for a machine that has no GPU."""

import shlex

RTX_4090 = "NVIDIA GeForce RTX 4090, 8.9"
CUDA_13 = "\n".join(f"compute_{each}" for each in (75, 80, 86, 89, 90, 100, 120))


def stand_in(folder, name, output="", status=0):
    folder.mkdir(exist_ok=True)
    (folder / name).write_text(f"#!/bin/sh\nprintf '%s\\n' {shlex.quote(output)}\nexit {status}\n")
    (folder / name).chmod(0o755)
