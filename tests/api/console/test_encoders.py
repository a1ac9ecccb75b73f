import json
import socket

import pytest
from playwright.sync_api import expect

from tests.api.console.acts import button, copied, overflows
from tests.support import serve


def test_embeddings_are_shown_with_the_cosine_of_each_pair(visit, starters):
    page, texts = visit(starters, "embeddings"), ["A <b>horse</b>", "A pony", "Taxes"]
    expect(page.locator("#embeddings-form option")).to_have_text(["embed"])
    page.get_by_label("Texts").fill("\n\n".join(texts))
    page.keyboard.press("Control+Enter")
    expect(page.locator(".matrix .text")).to_have_text(texts)
    vectors = [each["embedding"] for each in starters.post("/v1/embeddings", input=texts)["data"]]
    cosines = [sum(x * y for x, y in zip(a, b, strict=True)) for a in vectors for b in vectors]
    shown = map(float, page.locator(".cosine").all_inner_texts())
    assert list(shown) == pytest.approx(cosines, abs=0.006)
    body = copied(page, page, "Copy as curl").split("JSON'")[1].removesuffix("JSON\n")
    assert json.loads(body) == {"model": "embed", "input": texts}

    page.set_viewport_size({"width": 320, "height": 600})
    assert not overflows(page)
    expect(page.locator(".result .figure").first).to_have_text("embed")
    page.get_by_label("Texts").fill(f"a\nb\n{'horse ' * 600}\nd")
    button(page, "Embed").click()
    expect(page.locator(".result .failure")).to_contain_text("Text 3 has 602 tokens")
    page.get_by_label("Texts").fill(" \n\n")
    expect(page.get_by_label("Texts")).to_have_js_property("validationMessage", "Write some text.")


def test_documents_are_shown_best_first(visit, starters):
    page, documents = visit(starters, "rerank"), ["Taxes rose.", "Horses eat <i>hay</i>."]
    page.get_by_label("Query").fill("What do horses eat?")
    page.get_by_label("Documents").fill("\n".join(documents))
    button(page, "Rank").click()
    expect(page.locator(".ranking p")).to_have_text(documents[::-1])
    expect(page.locator(".ranking .warning")).to_have_count(0)

    page.get_by_label("Documents").fill(f"Hay.\n{'tax ' * 600} Horses eat hay.")
    button(page, "Rank").click()
    expect(page.locator(".ranking li", has_text="tax tax")).to_contain_text("Only the start")
    expect(page.locator(".ranking .warning")).to_have_count(1)


def test_small_scores_differ_and_no_cosine_is_minus_zero(visit, starters):
    shown = visit(starters, "rerank").evaluate("""async () => {
        const { cosine, score } = await import("./console/format.js");
        return [...[0.99987, 0.5, 0.00019, 0.000016].map(score), ...[-0.001, -0.2].map(cosine)];
    }""")
    assert shown == ["0.9999", "0.5000", "0.00019", "0.000016", "0.00", "-0.20"]


def test_a_server_that_has_gone_is_reported_without_a_request(visit, starters):
    page = visit(starters, "embeddings")
    expect(page.locator("#embeddings-form option")).to_have_text(["embed"])
    page.route("**/*", lambda route: route.abort())
    expect(page.locator("#trouble")).to_have_text("The server cannot be reached.")


def test_no_model_is_offered_until_it_is_known_what_it_can_do(visit):
    with socket.create_server(("127.0.0.1", 0)) as silent_hub:
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{silent_hub.getsockname()[1]}"}
        with serve("chat=org/absent", wait=False, env=env) as server:
            page = visit(server, "embeddings")
            expect(page.locator("#embeddings-form option")).to_have_text("Models are downloading…")
