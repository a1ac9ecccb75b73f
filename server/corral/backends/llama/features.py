"""What llama.cpp's CPU back end was compiled to use."""

import re

import llama_cpp

from corral.backends.llama.runtime import start


def cpu_features() -> list[str]:
    """Names such as `AVX2` and `OPENMP`."""
    start()
    _, _, of_cpu = llama_cpp.llama_print_system_info().decode().partition("CPU : ")
    return re.findall(r"(\w+) = 1\b", re.split(r"\w+ : ", of_cpu)[0])
