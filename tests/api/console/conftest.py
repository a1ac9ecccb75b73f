from functools import cache

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.api.console.acts import clear_site_data
from tests.browsers import launch

expect.set_options(timeout=30_000)

# These two pauses come between the page's looks at the server, which most checks wait for.
_LOOK_MORE_OFTEN = """{
    const wait = setTimeout;
    window.setTimeout = (act, ms) => wait(act, [1000, 5000].includes(ms) ? ms / 5 : ms);
}"""


@pytest.fixture(scope="package")  # Playwright's event loop would be in the way of other tests.
def browser_named():
    with sync_playwright() as playwright:
        yield cache(lambda name: launch(playwright, name))


@pytest.fixture(scope="module")
def browser(request, browser_named):
    return browser_named(request.param)


@pytest.fixture(scope="package")
def kept_tab(browser_named):
    """A blank tab that keeps a window open, since Chromium works for a second to open one."""
    permissions = ["clipboard-read", "clipboard-write"]
    with browser_named("chromium").new_context(permissions=permissions) as context:
        yield context.new_page()


@pytest.fixture
def browser_context(browser, request):
    """A profile that has stored nothing, and may use the clipboard."""
    if browser.browser_type.name != "chromium":
        with browser.new_context() as context:
            yield context
        return
    blank, origins = request.getfixturevalue("kept_tab"), set()

    def note_origin(page):
        page.on("load", lambda _: origins.add("/".join(page.url.split("/")[:3])))

    blank.context.on("page", note_origin)
    yield blank.context
    blank.context.remove_listener("page", note_origin)
    for page in set(blank.context.pages) - {blank}:
        page.close()
    for origin in origins:
        clear_site_data(blank, origin)


@pytest.fixture
def visit(browser_context):
    """Opens a server's console. A script's error or a breach of the policy fails the test."""
    page, faults = browser_context.new_page(), []
    page.on("pageerror", lambda error: faults.append(error))
    # Chromium also logs every refusal by the server, and tests ask for those.
    page.on("console", lambda line: "Failed to load" in line.text or faults.append(line.text))

    def visit(server, view="chat"):
        if view != "chat":
            page.add_init_script(_LOOK_MORE_OFTEN)
        page.goto(f"{server.http.base_url.join('/')}#{view}")
        return page

    yield visit
    page.unroute_all(behavior="ignoreErrors")
    # A page that closes with unsaved changes stores them, perhaps after the profile is cleared.
    page.evaluate("() => { Storage.prototype.setItem = () => {} }")
    page.close()
    assert not faults
