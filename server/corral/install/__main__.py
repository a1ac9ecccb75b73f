"""`python -m corral.install` prints the options for CMake, and tells the user what they build."""

import os
import sys

from corral.install.build import CPU_BUILD, choose_build, cmake_arguments, toolkit_for
from corral.install.gpus import find_gpus

if __name__ == "__main__":
    gpus, cmake_args = find_gpus(), os.environ.get("CMAKE_ARGS", "")
    build = choose_build(gpus, cmake_args)
    found = ", ".join(dict.fromkeys(gpu.name for gpu in gpus)) or "no GPU"
    given = f", with CMAKE_ARGS={cmake_args!r}" if cmake_args else ""
    print(f"Found {found}. llama.cpp is built for {build.backend}{given}.", file=sys.stderr)
    if gpus and choose_build(gpus) == build == CPU_BUILD:
        advice = f"install {toolkit_for(gpus[0])}, and run scripts/setup again"
        print(f"To use the {gpus[0].name}, {advice}.", file=sys.stderr)
    print(cmake_arguments(build, cmake_args))
