"""Tests that need a program which pip does not install."""

import os
import shutil

import pytest


def needs(program):
    """Skips without it, except in CI."""
    absent = not (shutil.which(program) or os.environ.get("CI"))
    return pytest.mark.skipif(absent, reason=f"{program} is not installed")
