"""From what the user names to a GGUF file on this machine.

`catalog` and `names` run in the front process and import nothing heavy. Downloads and
imports run in a child, `python -m corral.store`.
"""
