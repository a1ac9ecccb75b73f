from contextlib import suppress

import psutil
import pytest
from playwright.sync_api import expect

from tests.api.console.acts import button, overflows, say, steer
from tests.api.console.dialogs import choose, give
from tests.store.mock_hub import MockHub
from tests.support import wait_for
from tests.tiny_models import write_model
from tests.tiny_server import bearer, cards, serve_tiny

ADMIN_KEY = "root-of-all"


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    weights = write_model(tmp_path_factory.mktemp("upload"), "llama").read_bytes()
    hub = MockHub()
    hub.repositories = {
        "org/pony": {"<i>pony-F32.gguf": weights},
        "org/giant": {"giant-Q4_K_M.gguf": bytes(24 * 2**20)},
        "org/junk": {"junk.gguf": b"no model"},
    }
    hub.listed_sizes = {"giant-Q4_K_M.gguf": 2**50}
    yield hub
    hub.stop()


@pytest.fixture(scope="module")
def server(tmp_path_factory, hub):
    folder = tmp_path_factory.mktemp("models")
    env = {"HF_ENDPOINT": hub.url, "HF_HOME": str(folder / "hf")}
    with serve_tiny(folder, top=f'admin_key = "{ADMIN_KEY}"\nctx_size = 512', env=env) as server:
        server.http.headers.update(bearer(ADMIN_KEY))
        yield server


def is_pulling(process):
    with suppress(psutil.NoSuchProcess):  # It may have ended since it was listed.
        return "corral.store" in process.cmdline()


def look_up(page, source):
    page.get_by_label("Hugging Face repository").fill(source)
    button(page, "Look up").click()


@pytest.mark.firefox
def test_a_model_is_pulled_chatted_with_unloaded_and_deleted(visit, server, hub):
    page, downloads = visit(server, "models"), len(hub.downloads)
    look_up(page, "pony=org/pony")
    give(page, "Admin key", ADMIN_KEY)
    expect(page.locator("#pull-preview")).to_contain_text("<i>pony-F32.gguf")
    expect(page.locator("#pull-preview .fit b")).to_have_text("Fits.")
    assert len(hub.downloads) == downloads

    button(page, "Pull").click()
    expect(page.locator("#served h3")).to_have_text(["chat", "pony"])
    row = page.locator("#served li").last
    expect(row.locator(".fit b")).to_have_text("Fits.")
    expect(button(page, "Delete chat")).to_be_hidden()
    page.set_viewport_size({"width": 320, "height": 600})
    assert not overflows(page)

    button(page, "Chat with pony").click()
    steer(page, choices=["Neigh."])
    body, reply = say(page, "Hello")
    assert body["model"] == "pony"
    expect(reply).to_contain_text("Neigh.")
    page.get_by_role("link", name="Models").click()
    expect(row).to_contain_text("On CPU · 512 tokens of context")

    page.reload()
    button(page, "Delete pony").click()
    choose(page, "Delete pony?", "Cancel")
    button(page, "Unload pony").click()
    expect(row.locator(".state")).to_have_text("Not loaded")
    button(page, "Delete pony").click()
    choose(page, "Delete pony?", "Delete")
    expect(page.locator("#served h3")).to_have_text(["chat"])


@pytest.mark.chromium_only("In Firefox, Playwright's double click is two single ones")
def test_a_pull_shows_its_progress_or_its_failure_and_can_be_cancelled(visit, server, hub):
    page = visit(server, "models")
    look_up(page, "./chat/llama.gguf")
    give(page, "Admin key", ADMIN_KEY)
    expect(page.locator("#pull-preview")).to_contain_text("is not a Hugging Face repository")

    look_up(page, "org/junk")
    button(page, "Pull").click()
    expect(page.locator("#pulls").get_by_role("alert")).to_contain_text("not a GGUF")
    button(page, "Dismiss").click()

    look_up(page, "org/giant")
    expect(page.locator("#pull-preview .fit b")).to_have_text("Does not fit.")
    hub.stalls = True
    button(page, "Pull anyway").dblclick()
    expect(page.locator("#pulls")).to_contain_text("% of 24 MiB")
    expect(page.get_by_role("progressbar")).to_be_visible()
    button(page, "Cancel the pull of org/giant").click()
    wait_for(lambda: not any(map(is_pulling, server.workers)))
    hub.stalls = False
    assert "org/giant" not in cards(server)


def test_a_server_that_lets_nobody_pull_says_why(visit, tmp_path):
    with serve_tiny(tmp_path, top='api_key = "only"', load_on_startup=False) as server:
        page = visit(server, "models")
        give(page, "API key", "only")
        expect(page.locator("#store-refusal")).to_contain_text("Set admin_key")
        expect(page.get_by_label("Hugging Face repository")).to_be_hidden()
