"""What a user does at the console."""

from playwright.sync_api import expect

from tests.support import serve_config

CHAT = "**/v1/chat/completions"

# Playwright cannot read a request's body in Firefox, so the page's own fetch is wrapped.
_TAP = """() => {
    if (window.tap) return;
    const tap = (window.tap = { sent: [], added: {}, isPlayed: false }), send = fetch;
    window.fetch = async (path, options) => {
        if (path !== "v1/chat/completions") return send(path, options);
        const body = { ...JSON.parse(options.body), ...tap.added };
        tap.sent.push(body);
        if (!tap.isPlayed) return send(path, { ...options, body: JSON.stringify(body) });
        let stream;
        const reply = new ReadableStream({ start: (controller) => (stream = controller) });
        options.signal.addEventListener("abort", () => stream.error(options.signal.reason));
        tap.write = (data) => stream.enqueue(new TextEncoder().encode(`data: ${data}\\n\\n`));
        return new Response(reply);
    };
}"""


def serve_sources(folder, sources):
    """Serves each source under its name, on one thread, which leaves a core for the browser."""
    tables = (f'[models.{name}]\nsource = "{at}"\nn_threads = 1\n' for name, at in sources.items())
    return serve_config(folder, "".join(tables))


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def sent(page):
    """The bodies of the page's chat requests, since it was first asked for them."""
    page.evaluate(_TAP)
    return page.evaluate("tap.sent")


def requested(page, act):
    """The body of the chat request that `act` causes."""
    before = len(sent(page))
    act()
    page.evaluate(
        "async (n) => { for (let i = 0; i < 3000 && tap.sent.length <= n; i++)"
        " await new Promise((go) => setTimeout(go, 10)) }",
        before,
    )
    return sent(page)[before]


def answered(page, act):
    """The body of the chat request that `act` causes, and its reply on the page, once whole."""
    body, reply = requested(page, act), page.locator(".reply").last
    expect(reply).to_have_attribute("aria-busy", "false")
    return body, reply


def enter(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")


def say(page, text):
    return answered(page, lambda: enter(page, text))


def steer(page, **fields):
    """Adds fields to the page's chat requests, to get a known reply from random weights."""
    fields = {"enable_thinking": False} | fields
    page.evaluate(_TAP)
    page.evaluate("fields => { tap.added = fields; tap.isPlayed = false }", fields)
    return fields


class Played:
    """A reply whose chunks the test writes, so that it can act between any two."""

    def __init__(self, page, text=None, act=None):
        self._page = page
        page.evaluate(_TAP)
        page.evaluate("tap.isPlayed = true")
        self.body = requested(page, act or (lambda: enter(page, text)))

    def write(self, finish=None, **delta):
        chunk = {"choices": [{"delta": delta, "finish_reason": finish}]}
        self._page.evaluate("chunk => tap.write(JSON.stringify(chunk))", chunk)
        return self

    def end(self, content=""):
        self.write("stop", content=content)._page.evaluate("tap.write('[DONE]')")
        expect(button(self._page, "Send")).to_be_visible()
        return self.body


def contents(body):
    return [message["content"] for message in body["messages"]]


def copied(page, within, name):
    button(within, name).click()
    expect(button(within, "Copied")).to_be_visible()
    return page.evaluate("navigator.clipboard.readText()")


def clear_site_data(page, origin=None):
    """Only Chromium can be told to do this."""
    devtools = page.context.new_cdp_session(page)
    what = {"origin": origin or page.evaluate("origin"), "storageTypes": "indexeddb,local_storage"}
    devtools.send("Storage.clearDataForOrigin", what)
    devtools.detach()


def overflows(page):
    """Whether the page, or a pane of it, scrolls sideways."""
    panes = page.locator("html, main, #scroller, #settings")
    return panes.evaluate_all("all => all.some(pane => pane.scrollWidth > pane.clientWidth)")
