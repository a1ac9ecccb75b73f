import pytest
from playwright.sync_api import expect

expect.set_options(timeout=30_000)


@pytest.fixture
def visit(browser_context):
    """Opens a server's console. A script's error or a breach of the policy fails the test."""
    page, faults = browser_context.new_page(), []
    page.on("pageerror", lambda error: faults.append(error))
    # Chromium also logs every refusal by the server, and tests ask for those.
    page.on("console", lambda line: "Failed to load" in line.text or faults.append(line.text))

    def visit(server, view="chat"):
        page.goto(f"{server.http.base_url.join('/')}#{view}")
        return page

    yield visit
    page.unroute_all(behavior="ignoreErrors")
    page.close()
    assert not faults
