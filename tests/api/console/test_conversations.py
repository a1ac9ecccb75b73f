"""What the browser keeps: conversations with their versions, drafts and settings."""

import json
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.api.console.acts import CHAT, Played, button, clear_site_data, contents, steer

SAMPLES = sorted(Path(__file__).parents[2].glob("samples/console-*"))
# It writes what an earlier release left in a browser, with none of today's code.
RESTORE = """async ({ version, stores, localStorage: items }) => {
    Object.assign(localStorage, items);
    const request = indexedDB.open("corral", version);
    request.onupgradeneeded = () => {
        for (const [name, { keyPath, records }] of Object.entries(stores)) {
            const store = request.result.createObjectStore(name, { keyPath });
            for (const record of records) store.put(record);
        }
    };
    await new Promise((resolve) => (request.onsuccess = resolve));
    request.result.close();
}"""


@pytest.fixture
def page(visit, starters):
    page = visit(starters)
    expect(page.locator("#chat-model")).to_have_value("chat")
    return page


def shows(page, *texts):
    expect(page.locator(".said > p, .reply > .prose")).to_have_text(list(texts))


def lists(page, *titles):
    expect(page.locator("#conversation-list a > span")).to_have_text(list(titles))


def new_chat(page):
    button(page, "New chat").click()
    shows(page)


def second_tab(page):
    other = page.context.new_page()
    other.goto(page.url)
    return other


def downloaded(page, name):
    """The text of the file that the button saves. Playwright cannot read Firefox's downloads."""
    page.evaluate("""() => { window.saved = new Promise((resolve) => {
        URL.createObjectURL = (blob) => (resolve(blob.text()), "#");
        HTMLAnchorElement.prototype.click = () => {};
    }) }""")
    button(page, name).click()
    return page.evaluate("saved")


def import_file(page, data):
    file = {"name": "a.json", "mimeType": "application/json", "buffer": data}
    page.locator("#import-file").set_input_files(file)


def test_an_edit_and_a_retry_keep_the_earlier_versions_through_a_reload(page):
    page.get_by_label("System prompt").fill("Be brief.")
    Played(page, "Hay?").end("Yes.")
    Played(page, "Oats?").end("No.")
    Played(page, act=button(page, "Retry").last.click).end("Some.")
    button(page, "Edit").first.click()
    page.get_by_label("Edited text").fill("Straw?")
    body = Played(page, act=button(page, "Send again").click).end("Never.")
    assert contents(body) == ["Be brief.", "Straw?"]
    shows(page, "Straw?", "Never.")
    button(page, "Earlier version").click()
    shows(page, "Hay?", "Yes.", "Oats?", "Some.")
    button(page, "Earlier version").last.click()
    page.get_by_label("Message").fill("Why?")

    page.reload()
    shows(page, "Hay?", "Yes.", "Oats?", "No.")
    body = Played(page, act=button(page, "Send").click).end()
    assert contents(body) == ["Be brief.", "Hay?", "Yes.", "Oats?", "No.", "Why?"]


def test_a_retry_that_fails_leaves_the_good_reply_in_place(page):
    Played(page, "Hay?").end("Yes.")
    steer(page)
    page.route(CHAT, lambda route: route.abort())
    button(page, "Retry").click()
    expect(page.locator("#notice")).to_contain_text("cannot be reached")
    shows(page, "Hay?", "Yes.")
    assert contents(Played(page, "Oats?").end()) == ["Hay?", "Yes.", "Oats?"]


@pytest.mark.firefox
def test_a_reload_during_a_reply_keeps_all_that_had_arrived(page):
    Played(page, "Count")
    page.reload()
    played = Played(page, act=button(page, "Get a reply").click)
    played.write(content="One").write(content=" two")
    shows(page, "Count", "One two")
    page.reload()
    shows(page, "Count", "One two")
    expect(page.locator(".reply .note")).to_have_text("Unfinished")


def test_a_reply_goes_on_while_another_conversation_is_open(page):
    played = Played(page, "Count").write(content="One")
    lists(page, "Count")
    new_chat(page)
    played.write(content=" two")
    page.get_by_role("link", name="Count").click()
    expect(button(page, "Stop")).to_be_visible()
    played.end(" three")
    shows(page, "Count", "One two three")


@pytest.mark.firefox
def test_two_tabs_lose_nothing_of_each_others(page):
    Played(page, "Hay?").end("Yes.")
    other = second_tab(page)
    shows(other, "Hay?", "Yes.")
    other.get_by_label("Seed").fill("7")
    retried = Played(other, act=button(other, "Retry").click)
    page.get_by_label("Top p").fill("0.5")
    asked = Played(page, "Oats?")
    retried.end("Maybe.")
    button(other, "Options for Hay?").click()
    other.get_by_label("Title").fill("Fodder")
    button(other, "Rename").click()
    asked.end("No.")
    button(other, "Earlier version").click()
    shows(other, "Hay?", "Yes.", "Oats?", "No.")

    page.reload()
    lists(page, "Fodder")
    button(page, "Later version").click()
    shows(page, "Hay?", "Maybe.")
    played = Played(page, "Sure?").write(content="Qu")
    assert (played.body["seed"], played.body["top_p"]) == (7, 0.5)
    for name in ("Options for Fodder", "Delete", "Delete for good"):
        button(other, name).click()
    shows(page)
    page.reload()
    expect(page.locator("#conversation-list")).to_have_text("None yet.")


@pytest.mark.chromium_only("Playwright reaches a site's storage through Chromium's DevTools")
def test_with_the_quota_full_a_conversation_stays_until_there_is_room(
    visit, starters, browser_context
):
    page = visit(starters, "live")
    origin = {"origin": page.evaluate("origin")}
    devtools = browser_context.new_cdp_session(page)
    devtools.send("Storage.overrideQuotaForOrigin", origin | {"quotaSize": 1})
    page.on("dialog", lambda dialog: dialog.accept())
    page.get_by_role("link", name="Chat", exact=True).click()
    Played(page, "Hay?").end("Yes.")
    expect(page.locator("#unsaved")).to_contain_text("storage is full")
    assert "Yes." in downloaded(page, "Export all")
    page.reload()
    shows(page, "Hay?", "Yes.")
    expect(page.locator("#unsaved")).to_contain_text("storage is full")

    devtools.send("Storage.overrideQuotaForOrigin", origin)
    Played(page, "Oats?").end("No.")
    expect(page.locator("#unsaved")).to_be_hidden()
    shows(second_tab(page), "Hay?", "Yes.", "Oats?", "No.")


@pytest.mark.chromium_only("Playwright reaches a site's storage through Chromium's DevTools")
def test_a_conversation_that_goes_on_after_the_sites_data_was_cleared_is_kept_whole(page):
    Played(page, "Hay?").end("Yes.")
    shows(second_tab(page), "Hay?", "Yes.")
    clear_site_data(page)
    Played(page, "Oats?").end("No.")
    page.reload()
    shows(page, "Hay?", "Yes.", "Oats?", "No.")


def test_the_browser_is_asked_once_to_keep_what_has_been_saved(page):
    page.evaluate("() => { window.asked = 0; navigator.storage.persist = async () => ++asked }")
    Played(page, "Hay?").end("Yes.")
    shows(second_tab(page), "Hay?", "Yes.")
    assert page.evaluate("asked") == 1


def test_a_database_that_failed_to_open_is_tried_again(page):
    page.add_init_script("indexedDB.open = () => { throw new Error('The disk is full.') }")
    page.reload()
    Played(page, "Hay?").end("Yes.")
    expect(page.locator("#unsaved")).to_contain_text("The disk is full.")
    page.evaluate("delete indexedDB.open")
    Played(page, "Oats?").end("No.")
    shows(second_tab(page), "Hay?", "Yes.", "Oats?", "No.")


def test_an_export_that_is_too_long_for_the_browser_says_so(page):
    page.evaluate("() => { JSON.stringify = () => 'x'.repeat(2 ** 40) }")
    button(page, "Export all").click()
    expect(page.locator("#notice")).to_contain_text("too much for one file")


@pytest.mark.chromium_only("Playwright does not see Firefox's downloads")
def test_conversations_are_searched_exported_deleted_and_imported(page):
    Played(page, "<b>Hay?").end("Only in (WINTER).")
    new_chat(page)
    Played(page, "Oats?").end("In summer.")
    lists(page, "Oats?", "<b>Hay?")
    page.get_by_label("Search conversations").fill("(winter hay")
    lists(page, "<b>Hay?")
    expect(page.locator("mark")).to_have_text("(WINTER")
    page.get_by_label("Search conversations").fill("")

    with page.expect_download() as download:
        button(page, "Export all").click()
    button(page, "Options for Oats?").click()
    markdown = downloaded(page, "Export as Markdown")
    assert markdown == "# Oats?\n\n## You\n\nOats?\n\n## chat\n\nIn summer.\n"
    button(page, "Delete").click()
    button(page, "Delete for good").click()
    lists(page, "<b>Hay?")
    shows(page)

    text = download.value.path().read_text()
    looped = json.loads(text)
    for message in looped["conversations"][0]["messages"]:
        message["parent"] = message["id"]
    for words, bad in {
        "cut short": text[:-9],
        "not an export": "[]",
        "a later release": text.replace('"version":1', '"version":99'),
        "damaged": json.dumps(looped),
    }.items():
        import_file(page, bad.encode())
        expect(page.locator("#notice")).to_contain_text(words)
    import_file(page, text.encode("utf-16"))
    lists(page, "Oats?", "<b>Hay?")
    page.get_by_role("link", name="Oats?").click()
    shows(page, "Oats?", "In summer.")


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.name)
@pytest.mark.parametrize("source", ["browser.json", "export.json"])
def test_what_an_earlier_release_kept_opens_whole(visit, starters, browser_context, sample, source):
    stored, expected = (
        json.loads((sample / name).read_text()) for name in ("browser.json", "request.json")
    )
    with browser_context.new_page() as blank:
        blank.goto(str(starters.http.base_url.join("/console/icon.svg")))
        if source == "browser.json":
            blank.evaluate(RESTORE, stored)
    page = visit(starters)
    if source == "export.json":
        import_file(page, (sample / source).read_bytes())
    page.get_by_role("link", name="Zoë's zebra").click()
    expect(page.locator(".versions")).to_contain_text("2 / 2")
    body = Played(page, "Go on").end()
    if source == "browser.json":
        assert body == expected
    else:
        assert body["messages"] == expected["messages"][1:]  # An export has no settings.
