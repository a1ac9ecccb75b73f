import re

import pytest
from playwright.sync_api import expect

from tests.api.console.acts import button, copied, say
from tests.support import serve_config
from tests.tiny_models import write_model

KEY, ADMIN_KEY = "sesame-ü", "root-of-all"
ODD = "<i>&amp;"
ENDLESS = {"prompt": "a " * 40, "ignore_eos": True, "max_tokens": -1, "stream": False}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    (folder / "damaged.gguf").write_bytes(write_model(folder, "llama").read_bytes()[:50_000])
    tiny = 'source = "llama.gguf"\nn_threads = 1\nparallel = 2\nkv_size = 2048\n'
    config = (
        f'api_key = "{KEY}"\nadmin_key = "{ADMIN_KEY}"\n'
        f"[models.tiny]\n{tiny}"
        f'[models."{ODD}"]\n{tiny}n_batch = 64\nload_on_startup = false\n'
        '[models.damaged]\nsource = "damaged.gguf"\nload_on_startup = false\n'
    )
    with serve_config(folder, config) as server:
        server.http.headers = {"authorization": f"Bearer {KEY}".encode()}
        yield server


def give(page, title, key):
    page.get_by_role("dialog", name=title).get_by_label(title).fill(key)
    page.keyboard.press("Enter")


@pytest.fixture
def page(visit, server):
    page = visit(server, "live")
    give(page, "API key", KEY)
    expect(page.locator("#models h3")).to_have_text(["tiny", ODD, "damaged"])
    return page


def test_the_page_loads_without_a_key_asks_for_one_and_keeps_it_out_of_curl(visit, server):
    page = visit(server)
    expect(page.get_by_role("dialog")).to_be_visible()
    page.keyboard.press("Escape")
    button(page, "Enter the key").click()
    give(page, "API key", "wrong")
    expect(page.get_by_role("dialog")).to_contain_text("did not accept")
    give(page, "API key", KEY)
    expect(page.locator("#chat-model")).to_have_value("tiny")

    page.reload()
    page.get_by_label("Max tokens").fill("1")
    command = copied(page, say(page, "Hello")[1], "Copy as curl")
    assert ("sesame" in command, "Bearer $CORRAL_API_KEY" in command) == (False, True)


def test_the_admin_loads_and_unloads_and_watching_keeps_nothing_loaded(page, server):
    state = page.locator("#models .state")
    expect(state).to_have_text(["Loaded", "Not loaded", "Not loaded"])
    button(page, f"Load {ODD}").click()
    give(page, "Admin key", ADMIN_KEY)
    expect(page.locator("#devices li")).to_have_text(["tiny", ODD])
    admin = {"authorization": f"Bearer {ADMIN_KEY}"}
    server.http.post("/models/load", json={"model": ODD, "keep_alive": 2}, headers=admin)
    expect(state.nth(1)).to_have_text("Not loaded")

    button(page, "Load damaged").click()
    expect(page.locator("#models").get_by_role("alert")).to_contain_text("could not be loaded")
    button(page, "Unload tiny").click()
    expect(page.locator("#activity")).to_have_text("No chat model is loaded.")
    button(page, "Load tiny").click()
    expect(state).to_have_text(["Loaded", "Not loaded", "Failed"])


def test_work_shows_in_the_plots_the_memory_and_the_queue(page, server):
    for _ in range(2):
        usage = server.post("/v1/completions", **ENDLESS | {"max_tokens": 5})["usage"]
    hits = usage["prompt_tokens_details"]["cached_tokens"] / (2 * usage["prompt_tokens"])
    expect(page.locator(".plot > b").nth(2)).to_have_text(f"{hits:.0%}")
    expect(page.locator(".plot > b").nth(1)).to_have_text(re.compile(r"\d m?s"))
    expect(page.locator(".plot").first).to_contain_text("10 tokens since loading")

    endless = ENDLESS | {"n": 3, "ctx_shift": True, "stream": True}
    with server.http.stream("POST", "/v1/completions", json=endless):
        states = page.locator(".requests .state")
        expect(states).to_have_text(["Generating", "Generating", "Queued"])
        expect(page.locator(".slots .live")).to_have_count(2)
    expect(page.get_by_text("No requests are running.")).to_be_visible()


def test_memory_is_drawn_in_four_parts_that_add_up(page, server):
    status = server.http.get("/status").json()
    status["models"][0]["kv"] = {"size": 1000, "live": 300, "shared": 100, "cached": 250}
    page.route("**/status", lambda route: route.fulfill(json=status))
    expect(page.locator(".key")).to_have_text(["200 live", "100 shared", "250 cached", "450 free"])


def test_a_reloaded_model_and_a_pause_in_watching_make_no_spike(page):
    grown = page.evaluate("""async () => {
        const { History, sum } = await import("./console/live/history.js");
        const history = new History();
        const look = (time, made) =>
            history.add([{ model: "m", totals: { ...sum([]), generated_tokens: made } }], time);
        look(0, 500), look(1000, 530), look(2000, 7);
        history.interrupt();
        look(9000, 900), look(10000, 904);
        return history.intervals.map((each) => each.generated_tokens);
    }""")
    assert grown == [30, 7, 4]


def test_it_asks_only_while_it_is_seen_and_outlasts_an_outage(page):
    page.route("**/status", lambda route: route.abort())
    expect(page.locator("#trouble")).to_have_text("The server cannot be reached.")
    page.unroute("**/status")
    expect(page.locator("#trouble")).to_be_hidden()

    page.clock.install()
    page.get_by_role("link", name="Chat").click()
    expect(page.get_by_label("Message")).to_be_visible()
    asked = []
    page.on("request", lambda request: asked.append(request.url.rpartition("/")[2]))
    page.clock.run_for(10_000)
    page.evaluate("fetch('health')")
    assert ("health" in asked, "status" in asked) == (True, False)
