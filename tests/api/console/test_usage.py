import pytest
from playwright.sync_api import expect

from tests.api.console.acts import button, overflows
from tests.api.console.dialogs import choose, give
from tests.api.openai.batches.jobs import ended, line, prompts, start
from tests.tiny_server import ENDLESS, bearer, serve_tiny

KEYS = 'admin_key = "admin"\nkeys.ann.key = "ann"\nkeys.bot.key = "bot"'


@pytest.fixture(scope="module")
def server(tmp_path_factory, browser):
    """Each browser has its own, since the tests count what it has done."""
    with serve_tiny(tmp_path_factory.mktemp("usage"), top=KEYS, ctx_size=512) as server:
        server.http.headers.update(bearer("ann"))
        yield server


def test_the_admin_sees_each_keys_tokens_and_no_other_key_does(visit, server):
    usage = server.post("/v1/completions", prompt="a", max_tokens=5, ignore_eos=True)["usage"]
    page = visit(server, "usage")
    give(page, "API key", "ann")
    choose(page, "Admin key", "Cancel")
    expect(page.locator("#trouble")).to_contain_text("needs the admin key")
    button(page, "Enter the key").click()
    give(page, "Admin key", "admin")
    cells = page.locator(".counts tbody tr", has_text="ann").locator("th, td:not(.share)")
    expect(cells).to_have_text(["ann", "1", str(usage["prompt_tokens"]), "0", "5"])
    expect(page.locator("#trouble")).to_be_hidden()

    page.get_by_label("By").select_option("Key and model")
    expect(cells.nth(1)).to_have_text("chat")
    page.set_viewport_size({"width": 320, "height": 600})
    assert not overflows(page)


def test_the_admin_follows_another_keys_batches_and_cancels_one(visit, server):
    bot = server.openai.with_options(api_key="bot")
    oldest = ended(bot, start(bot, prompts(3)))
    for _ in range(19):
        start(bot, ["not JSON"])
    batch = start(bot, [*prompts(2), line("endless", **ENDLESS)])
    page = visit(server, "usage")
    give(page, "API key", "admin")
    row = page.locator("#batches li").first
    expect(row).to_contain_text("bot · chat · /v1/completions")
    expect(row).to_contain_text("Running2 of 3 requests answered")

    assert server.http.post(f"/status/batches/{batch.id}/cancel").status_code == 403
    button(page, f"Cancel {batch.id}").click()
    choose(page, "Stop this batch?", "Stop it")
    expect(row.locator(".state")).to_have_text("Cancelled")
    assert ended(bot, batch).request_counts.completed == 2

    button(page, "Older").dblclick()
    expect(page.locator("#batches code")).to_have_text([oldest.id])
    button(page, "Newer").click()
    expect(page.locator("#batches li")).to_have_count(20)
