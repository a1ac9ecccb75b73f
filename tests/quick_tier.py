"""`--quick` runs only the tests that stay inside this process and are not marked `thorough`.

Nobody has to keep a list: a test is left out at the moment when it, or one of its fixtures, would
start a program or use the network. One that does so from an event loop or a thread needs the mark.
"""

import asyncio
import socket
import sys
import threading

import pytest

_LEFT_OUT = "not in the quick tier"


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help=__doc__.splitlines()[0])


def pytest_configure(config):
    if config.getoption("--quick"):
        config.pluginmanager.register(QuickTier())


def is_left_out(report):
    return report.skipped and _LEFT_OUT in str(report.longrepr)


def _reaches_outside(event, arguments):
    """Python raises these audit events before it opens anything, so nothing is left open."""
    if event == "socket.__new__":
        return arguments[1] in (socket.AF_INET, socket.AF_INET6)
    return event in ("subprocess.Popen", "socket.getaddrinfo")


def _can_stop_here():
    """An exception in a task or a thread would leave the test waiting for it, not end it."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return threading.current_thread() is threading.main_thread()
    return False


class QuickTier:
    def __init__(self):
        self._is_testing = False
        sys.addaudithook(self._audit)

    def _audit(self, event, arguments):
        if self._is_testing and _reaches_outside(event, arguments) and _can_stop_here():
            pytest.skip(_LEFT_OUT)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self):
        self._is_testing = True
        try:
            return (yield)
        finally:
            self._is_testing = False

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item):
        # Playwright starts its programs from an event loop, where `_audit` cannot stop it.
        if item.get_closest_marker("thorough") or "browser" in item.fixturenames:
            pytest.skip(_LEFT_OUT)

    def pytest_report_teststatus(self, report):
        """Counts these apart from skips, which mean that this machine lacks something."""
        return ("deselected", "-", "LEFT OUT") if is_left_out(report) else None
