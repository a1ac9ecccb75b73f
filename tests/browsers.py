"""A test that needs a browser runs in Chromium and, if it is marked `firefox`, in Firefox too.

Both are the system's own, so Playwright downloads nothing.
"""

import shutil

import pytest

_PROGRAMS = {"chromium": ("chromium", "chromium-browser"), "firefox": ("firefox-esr", "firefox")}


def pytest_addoption(parser):
    parser.addoption("--firefox", action="store_true", help="Run every browser test in Firefox too")


def pytest_configure(config):
    config.addinivalue_line("markers", "firefox: runs in Firefox as well as in Chromium")
    config.addinivalue_line("markers", "chromium_only(reason): cannot be run in Firefox")


def pytest_generate_tests(metafunc):
    if "browser" in metafunc.fixturenames:
        is_marked = metafunc.definition.get_closest_marker("firefox")
        is_possible = not metafunc.definition.get_closest_marker("chromium_only")
        in_both = is_marked or (is_possible and metafunc.config.getoption("--firefox"))
        names = list(_PROGRAMS) if in_both else ["chromium"]
        metafunc.parametrize("browser", names, indirect=True, scope="module")


def launch(playwright, name):
    if not (path := next(filter(None, map(shutil.which, _PROGRAMS[name])), None)):
        pytest.skip(f"{name} is not on PATH")
    if name == "chromium":
        flags = ["--disable-gpu", "--disable-quic"]
        flags += ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"]
        return playwright.chromium.launch(executable_path=path, args=flags)
    # This channel speaks WebDriver BiDi, which a Firefox without Playwright's patches has.
    return playwright.firefox.launch(
        executable_path=path,
        channel="moz-firefox",
        firefox_user_prefs={
            "dom.events.testing.asyncClipboard": True,
            "media.navigator.permission.disabled": True,
            "media.navigator.streams.fake": True,
        },
    )
