"""In CI, a test that skips fails, unless it is marked `may_skip`."""

import os

import pytest

from tests.quick_tier import is_left_out


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return _fail_if_unexpected((yield), item)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """A whole module can skip while it is imported."""
    return _fail_if_unexpected((yield), collector)


def _fail_if_unexpected(report, node):
    is_skip = report.skipped and not hasattr(report, "wasxfail") and not is_left_out(report)
    if is_skip and os.environ.get("CI") and not node.get_closest_marker("may_skip"):
        _path, _line, reason = report.longrepr
        report.outcome = "failed"
        report.longrepr = f"{reason}\nInstall what it needs in .ci/run, or mark it `may_skip`."
    return report
