"""What a user does at the console."""

from playwright.sync_api import expect

CHAT = "**/v1/chat/completions"


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def answered(page, act):
    """The body of the chat request that `act` causes, and its reply on the page, once whole."""
    with page.expect_request(CHAT) as sent:
        act()
    reply = page.locator(".reply").last
    expect(reply).to_have_attribute("aria-busy", "false")
    return sent.value.post_data_json, reply


def say(page, text):
    field = page.get_by_label("Message")
    field.fill(text)
    return answered(page, lambda: field.press("Enter"))


def steer(page, **fields):
    """Adds fields to the page's chat requests, to get a known reply from random weights."""
    fields = {"enable_thinking": False} | fields
    page.route(CHAT, lambda route: route.continue_(post_data=route.request.post_data_json | fields))
    return fields


def copied(page, within, name):
    button(within, name).click()
    expect(button(within, "Copied")).to_be_visible()
    return page.evaluate("navigator.clipboard.readText()")


def overflows(page):
    """Whether the page, or a pane of it, scrolls sideways."""
    panes = page.locator("html, main, #scroller, #settings")
    return panes.evaluate_all("all => all.some(pane => pane.scrollWidth > pane.clientWidth)")
