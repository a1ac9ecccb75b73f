import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect

from tests.api.console.acts import button, copied, say
from tests.api.console.dialogs import choose, give
from tests.rpc_devices import GIB, rpc_devices
from tests.support import freeze, serve_config
from tests.tiny_models import write_model
from tests.tiny_server import ask, bearer, serve_tiny, streaming

KEY, ADMIN_KEY = "sesame-ü", "root-of-all"
ODD = "<i>&amp;"
ENDLESS = {"prompt": "a " * 40, "ignore_eos": True, "max_tokens": -1, "stream": False}


@pytest.fixture(scope="module")
def server(tmp_path_factory, browser):
    """Each browser has its own, since the tests change it."""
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


@pytest.fixture
def page(visit, server):
    page = visit(server, "live")
    give(page, "API key", KEY)
    expect(page.locator("#live-models h3")).to_have_text(["tiny", ODD, "damaged"])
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


def test_a_key_that_is_given_for_a_message_ends_the_banner_and_fills_the_menus(visit, server):
    page = visit(server)
    choose(page, "API key", "Cancel")
    expect(page.locator("#trouble")).to_contain_text("needs an API key")
    page.get_by_label("Message").fill("Hello")
    page.keyboard.press("Enter")
    give(page, "API key", KEY)
    expect(page.locator("#trouble")).to_be_hidden()
    expect(page.locator("#chat-model")).to_have_value("tiny")


def test_the_admin_loads_and_unloads_and_watching_keeps_nothing_loaded(page, server):
    state = page.locator("#live-models .state")
    expect(state).to_have_text(["Loaded", "Not loaded", "Not loaded"])
    button(page, f"Load {ODD}").click()
    give(page, "Admin key", ADMIN_KEY)
    expect(page.locator("#devices li")).to_have_text(["tiny", ODD])
    admin = bearer(ADMIN_KEY)
    server.http.post("/models/load", json={"model": ODD, "keep_alive": "48h"}, headers=admin)
    expect(page.locator("#live-models li").nth(1)).to_contain_text(re.compile(r"until .* 20\d\d"))
    server.http.post("/models/load", json={"model": ODD, "keep_alive": 2}, headers=admin)
    expect(state.nth(1)).to_have_text("Not loaded")

    button(page, "Load damaged").click()
    expect(page.locator("#live-models").get_by_role("alert")).to_contain_text("could not be loaded")
    button(page, "Unload tiny").click()
    expect(page.locator("#activity")).to_have_text("No chat model is loaded.")
    button(page, "Load tiny").click()
    expect(state).to_have_text(["Loaded", "Not loaded", "Failed"])

    page.evaluate("sessionStorage.removeItem('corral-admin-key')")
    button(page, "Load damaged").click()
    choose(page, "Admin key", "Cancel")
    expect(button(page, "Load damaged")).to_have_attribute("aria-disabled", "false")
    expect(page.locator("#live-models").get_by_role("alert")).to_contain_text("could not be loaded")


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


def test_the_time_to_the_first_token_includes_the_wait_for_a_load(page, server):
    timings = server.post("/v1/completions", model=ODD, prompt="a", max_tokens=1)["timings"]
    assert timings["time_to_first_token_ms"] > timings["load_ms"] > timings["prompt_ms"]
    figure = page.locator(".plot > b").nth(1)
    expect(figure).to_have_text(re.compile(r"\d m?s"))
    number, unit = figure.inner_text().replace(",", "").split()
    shown = float(number) * {"s": 1000, "ms": 1}[unit]
    assert shown == pytest.approx(timings["time_to_first_token_ms"], rel=0.01)


def test_unloading_a_busy_model_is_asked_about_and_shown(page, server):
    row = page.locator("#live-models li").first
    with streaming(server, "tiny"):
        expect(page.locator(".requests .state")).to_have_text(["Generating"])
        expect(page.locator(".requests td").last).to_have_text(re.compile(r"\d s"))
        button(page, "Unload tiny").click()
        expect(page.get_by_role("dialog")).to_contain_text("It is serving 1 request.")
        choose(page, "Unload tiny?", "Unload")
        give(page, "Admin key", ADMIN_KEY)
        expect(row).to_contain_text("Unloadingwaiting for 1 request to finish")
    expect(row.locator(".state")).to_have_text("Not loaded")
    button(page, "Load tiny").click()
    expect(row.locator(".state")).to_have_text("Loaded")


def test_a_stopped_worker_is_named_and_the_rest_goes_on_beside_a_gpu(visit, tmp_path):
    with rpc_devices(GIB) as addresses:
        models = {"far": {"rpc": addresses}, "near": {}}
        with serve_tiny(tmp_path, models=models, ctx_size=256, parallel=2) as server:
            page = visit(server, "live")
            gpu = page.locator(".device", has_text="RPC0")
            expect(gpu).to_contain_text(f"GPU · {addresses[0]}")
            expect(gpu).to_contain_text("1 GiB free")
            expect(gpu.locator("li")).to_have_text(["far"])

            far, near = (page.locator("#activity article", has_text=name) for name in models)
            (stopped,) = (each for each in server.workers if each.net_connections("tcp"))
            freeze(stopped)
            with ThreadPoolExecutor() as threads:
                try:
                    answer = threads.submit(ask, server, "far")
                    expect(far.locator(".warning")).to_contain_text("has not answered")
                    expect(far.locator(".state")).to_have_text("Queued")
                    with streaming(server, "near"):
                        expect(near.locator(".state")).to_have_text("Generating")
                    assert 'kv_size_tokens{model="far"}' not in server.http.get("/metrics").text
                    assert server.http.get("/v1/devices").status_code == 200
                    expect(far.locator(".warning")).to_be_visible()
                finally:
                    stopped.resume()
                assert answer.result()["choices"]
            expect(far.locator(".warning")).to_be_hidden()


def test_memory_is_drawn_in_four_parts_that_add_up(page, server):
    status = server.http.get("/status").json()
    del status["models"][1:]
    status["models"][0]["kv"] = {"size": 1000, "live": 300, "shared": 100, "cached": 250}
    page.route("**/status", lambda route: route.fulfill(json=status))
    expect(page.locator(".key")).to_have_text(["200 live", "100 shared", "250 cached", "450 free"])


def test_a_reloaded_model_and_a_pause_in_watching_make_no_spike(page):
    grown = page.evaluate("""async () => {
        const { History, sum } = await import("./console/live/history.js");
        const history = new History();
        const look = (time, made, silent_seconds) => {
            const totals = { ...sum([]), generated_tokens: made };
            history.add([{ model: "m", totals, silent_seconds }], time);
        };
        look(0, 500), look(1000, 530), look(2000, 7);
        history.interrupt();
        look(9000, 900), look(10000, 904), look(11000, 904, 2), look(12000, 2000);
        return history.intervals.map((each) => each.generated_tokens);
    }""")
    assert grown == [30, 7, 4, 0, 0]


def test_an_outage_greys_the_figures_and_leaves_a_gap_and_no_error(page):
    view, bars = page.locator("[data-view=live]"), page.locator(".plot").first.locator("rect")
    expect(bars).not_to_have_count(0)
    page.route("**/*", lambda route: route.abort())
    button(page, "Unload tiny").click()
    expect(page.locator("#trouble")).to_have_text("The server cannot be reached.")
    expect(view).to_have_css("filter", "grayscale(1)")
    problem = page.locator("#live-models li").first.get_by_role("alert")
    expect(problem).to_have_text("The server cannot be reached.")
    before = bars.count()

    # The first look after the outage draws no bar, and it is the one that ends the banner.
    page.evaluate("""() => { window.drawn = new Promise((resolve) => {
        const tell = () => resolve(document.querySelectorAll(".plot:first-child rect").length);
        new MutationObserver(tell).observe(trouble, { childList: true });
    }) }""")
    page.unroute("**/*")
    assert page.evaluate("drawn") == before
    expect(problem).to_be_hidden()
    expect(view).to_have_css("filter", "none")


def test_a_server_that_hangs_is_reported(page):
    page.evaluate("AbortSignal.timeout = AbortSignal.timeout.bind(AbortSignal, 200)")
    page.route("**/status", lambda _: None)
    expect(page.locator("#trouble")).to_have_text("The server is not answering.")


def test_it_asks_only_while_it_is_seen(page):
    page.get_by_role("link", name="Chat").click()
    expect(page.get_by_label("Message")).to_be_visible()
    asked = []
    page.on("request", lambda request: asked.append(request.url.rpartition("/")[2]))
    page.wait_for_event("request", lambda _: "models" in asked)
    assert ("models" in asked, "status" in asked) == (True, False)
