import json

import pytest
from playwright.sync_api import expect

from tests.api.console.acts import button, copied, overflows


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
    page.get_by_label("Texts").fill("horse " * 600)
    button(page, "Embed").click()
    expect(page.locator(".result .failure")).to_contain_text("512")


def test_documents_are_shown_best_first(visit, starters):
    page, documents = visit(starters, "rerank"), ["Taxes rose.", "Horses eat <i>hay</i>."]
    page.get_by_label("Query").fill("What do horses eat?")
    page.get_by_label("Documents").fill("\n".join(documents))
    button(page, "Rank").click()
    expect(page.locator(".ranking p")).to_have_text(documents[::-1])
