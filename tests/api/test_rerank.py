import math

import pytest

PATH = "/v1/rerank"
QUERY = "Who wrote Emma?"
DOCUMENTS = [
    "Emma Watson is an English actress.",
    "Emma is a novel written by Jane Austen, published in 1815.",
    "Rain is expected on Tuesday.",
    "Jane Austen wrote six novels, among them Emma and Persuasion.",
    "Emma Stone won an Academy Award.",
    "Copper conducts electricity.",
]


def test_the_best_come_first_with_their_index_and_text(starters):
    results = starters.post(PATH, query=QUERY, documents=DOCUMENTS, top_n=3)["results"]
    scores = [result["relevance_score"] for result in results]
    assert {result["index"] for result in results[:2]} == {1, 3}
    assert 1 >= scores[0] >= scores[1] > 0.9 > scores[2] >= 0
    assert [r["document"]["text"] for r in results] == [DOCUMENTS[r["index"]] for r in results]


def test_scores_are_the_sigmoid_of_the_raw_ones(starters):
    objects = [{"text": text} for text in DOCUMENTS]
    raw = starters.post(
        PATH, query=QUERY, documents=objects, raw_scores=True, return_documents=False
    )
    scored = starters.post(PATH, query=QUERY, documents=DOCUMENTS, top_n=100)
    assert [set(result) for result in raw["results"]] == [{"index", "relevance_score"}] * 6
    expected = [1 / (1 + math.exp(-result["relevance_score"])) for result in raw["results"]]
    assert [result["relevance_score"] for result in scored["results"]] == pytest.approx(expected)


def test_a_long_document_is_cut_to_fit_and_returned_whole(starters):
    long = DOCUMENTS[1] + " It is about a village." * 2000
    reply = starters.post(PATH, query=QUERY, documents=["", long])
    assert reply["results"][0]["document"]["text"] == long
    assert reply["usage"]["prompt_tokens"] == 7 + 512


def test_a_long_query_leaves_room_for_the_document(starters):
    results = starters.post(PATH, query=QUERY * 500, documents=DOCUMENTS[1:3])["results"]
    assert results[0]["relevance_score"] > results[1]["relevance_score"]


def test_documents_can_be_cut_shorter(starters):
    reply = starters.post(PATH, query=QUERY, documents=DOCUMENTS[:1], max_tokens_per_doc=2)
    assert reply["usage"]["prompt_tokens"] == 7 + 2
