import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

_FLAGS = ["--disable-gpu", "--disable-quic"]

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")  # Playwright's event loop would be in the way of other tests.
def browser():
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not on PATH")
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=path, args=_FLAGS)
        yield chromium.new_context(permissions=["clipboard-read", "clipboard-write"])


@pytest.fixture
def visit(browser):
    """Opens a server's console. A script's error or a breach of the policy fails the test."""
    page, faults = browser.new_page(), []
    page.on("pageerror", faults.append)
    # Chromium also logs every refusal by the server, and tests ask for those.
    page.on("console", lambda line: "Failed to load" in line.text or faults.append(line.text))

    def visit(server, view="chat"):
        page.goto(f"{server.http.base_url.join('/')}#{view}")
        return page

    yield visit
    page.unroute_all(behavior="ignoreErrors")
    page.close()
    assert not faults
