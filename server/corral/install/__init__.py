"""This machine's GPUs, and the build of llama.cpp that suits them.

`scripts/setup` runs it before anything is installed, so it uses only the standard library.
"""
