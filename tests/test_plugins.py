"""The rules by which this suite leaves tests out, tried on a small suite."""

from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SUITE = """
import socket, subprocess, pytest

@pytest.fixture
def program():
    subprocess.run("true")

def test_plain(): pass
def test_with_a_program(program): pass
def test_with_a_port(): socket.create_server(("127.0.0.1", 0)).close()

@pytest.mark.thorough
def test_thorough(): pass

@pytest.mark.skipif(True, reason="no such program")
def test_unexpected_skip(): pass

@pytest.mark.may_skip
def test_expected_skip(): pytest.skip("no such CPU feature")
"""


@pytest.fixture
def run(pytester, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.delenv("CI", raising=False)
    pytester.makepyprojecttoml((ROOT / "pyproject.toml").read_text())
    pytester.makeconftest('pytest_plugins = ["tests.quick_tier", "tests.skips"]')
    pytester.makepyfile(test_suite=SUITE)
    return lambda *arguments: pytester.runpytest_subprocess(".", *arguments)


def test_the_quick_tier_leaves_out_programs_ports_and_thorough_tests(run):
    run("--quick").assert_outcomes(passed=1, deselected=3, skipped=2)


def test_skips_are_listed_with_their_reasons(run):
    result = run()
    result.assert_outcomes(passed=4, skipped=2)
    result.stdout.fnmatch_lines(["SKIPPED*no such program", "SKIPPED*no such CPU feature"])


def test_in_ci_an_unexpected_skip_fails(run, pytester, monkeypatch):
    monkeypatch.setenv("CI", "1")
    pytester.makepyfile(test_module="import pytest; pytest.importorskip('no_such_module')")
    result = run("--continue-on-collection-errors")
    result.assert_outcomes(passed=4, skipped=1, errors=2)
    result.stdout.fnmatch_lines(["*no_such_module*", "*no such program"])
