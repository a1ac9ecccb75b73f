"""Programs that answer as the GPU vendors' tools do, for a machine that has no GPU."""

import shlex

RTX_4090 = "NVIDIA GeForce RTX 4090, 8.9"
CUDA_13 = "\n".join(f"compute_{each}" for each in (75, 80, 86, 89, 90, 100, 120))


def stand_in(folder, name, output="", status=0):
    """`output` may be a table by the first argument, and then any other argument fails."""
    answers = output if isinstance(output, dict) else {"*": output}
    cases = "".join(
        f"{first}) printf '%s\\n' {shlex.quote(text)}; exit {status};;\n"
        for first, text in answers.items()
    )
    folder.mkdir(exist_ok=True)
    (folder / name).write_text(f'#!/bin/sh\ncase "${{1-}}" in\n{cases}esac\nexit 1\n')
    (folder / name).chmod(0o755)
