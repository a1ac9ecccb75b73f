import math
from functools import partial

import cohere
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


LONG = DOCUMENTS[2] * 200


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank", "/rerank", "/reranking"])
@pytest.mark.parametrize("field", ["documents", "texts"])
@pytest.mark.parametrize(
    ("options", "cut"),
    [({}, {1}), ({"max_tokens_per_doc": 5}, {0, 1}), ({"query": QUERY * 500}, {0, 1, 2})],
    ids=["context", "max_tokens_per_doc", "query"],
)
def test_what_was_cut_is_marked(starters, path, field, options, cut):
    reply = starters.post(path, **{"query": QUERY, field: [DOCUMENTS[1], LONG, "tea"]} | options)
    results = reply if field == "texts" else reply["results"]
    assert {result["index"] for result in results if result.get("truncated")} == cut


def test_a_pair_that_just_fits_is_not_marked(starters):
    reply = starters.post(PATH, query=QUERY, documents=["tea " * 505], truncate=False)
    assert reply["usage"]["prompt_tokens"] == 512
    assert "truncated" not in reply["results"][0]
    assert "warnings" not in reply["meta"]
    assert starters.post(PATH, query=QUERY, documents=["tea " * 506])["results"][0]["truncated"]


@pytest.mark.parametrize("kind", [cohere.Client, cohere.ClientV2])
def test_coheres_sdk_learns_of_a_cut_even_outside_the_best(starters, kind):
    rerank = partial(cohere_client(kind, starters).rerank, model="rerank", query=QUERY)
    assert rerank(documents=[LONG]).results[0].truncated is True
    reply = rerank(documents=[DOCUMENTS[1], LONG], top_n=1)
    assert [result.index for result in reply.results] == [0]
    assert reply.meta.warnings == ["These documents, or the query, were cut before scoring: 1."]


def cohere_client(kind, server):
    return kind(api_key="none", base_url=str(server.http.base_url), httpx_client=server.http)


def test_coheres_second_version(starters):
    client = cohere_client(cohere.ClientV2, starters)
    reply = client.rerank(model="rerank", query=QUERY, documents=DOCUMENTS, top_n=2, priority=1)
    assert {result.index for result in reply.results} == {1, 3}
    assert not hasattr(reply.results[0], "document")
    assert reply.id
    assert reply.meta.tokens.input_tokens > 6 * 7
    with pytest.raises(cohere.BadRequestError, match="relevant_spans"):
        client.rerank(
            model="rerank", query=QUERY, documents=[""], relevant_spans={"mode": "enabled"}
        )
    with pytest.raises(cohere.NotFoundError):
        client.rerank(model="rerank-v3.5", query=QUERY, documents=DOCUMENTS)


def test_coheres_first_version_ranks_the_named_fields_and_keeps_the_rest(starters):
    documents = [
        {"text": DOCUMENTS[1], "id": "a"},
        {"title": DOCUMENTS[3], "text": DOCUMENTS[2], "id": "b"},
    ]

    def best(**options):
        client = cohere_client(cohere.Client, starters)
        reply = client.rerank(query=QUERY, documents=documents, return_documents=True, **options)
        return [(r.document.id, r.relevance_score > 0.5) for r in reply.results]

    assert best() == [("a", True), ("b", False)]
    assert sorted(best(rank_fields=["title", "text"])) == [("a", True), ("b", True)]


@pytest.mark.parametrize("path", ["/rerank", "/reranking", "/v1/reranking"])
def test_jinas_shape_on_llama_servers_paths(starters, path):
    documents = [{"text": DOCUMENTS[2]}, DOCUMENTS[1]]
    reply = starters.post(path, query={"text": QUERY}, documents=documents, top_n=1)
    assert [(r["index"], r["document"]) for r in reply["results"]] == [(1, {"text": DOCUMENTS[1]})]
    assert reply["usage"]["total_tokens"] > 0


def test_teis_shape_is_answered_with_a_bare_list(starters):
    plain = starters.post("/rerank", query=QUERY, texts=DOCUMENTS[1:3], truncate=False)
    assert [set(rank) for rank in plain] == [{"index", "score"}] * 2
    raw = starters.post(
        "/rerank", query=QUERY, texts=DOCUMENTS[1:3], raw_scores=True, return_text=True
    )
    assert [rank["text"] for rank in raw] == DOCUMENTS[1:3]
    assert raw[0]["score"] > 1 > plain[0]["score"] > plain[1]["score"] > 0 > raw[1]["score"]


def test_without_truncate_a_long_pair_is_refused(starters):
    texts = ["tea", "tea " * 600]
    error = starters.refusal("/rerank", query=QUERY, texts=texts, truncate=False)
    assert (error["code"], error["param"]) == ("context_length_exceeded", "documents")
    assert len(starters.post("/rerank", query=QUERY, texts=texts, truncate=True)) == 2


@pytest.mark.parametrize(
    ("fault", "param"),
    [
        ({"documents": None}, "documents"),
        ({"documents": []}, "documents"),
        ({"texts": ["a"]}, "documents"),
        ({"documents": [7]}, "documents[0]"),
        ({"documents": [{"title": "a"}]}, "documents[0].text"),
        ({"documents": [{"text": 7}]}, "documents[0].text"),
        ({"documents": [{"image": "data:,"}]}, "documents[0].image"),
        ({"query": ""}, "query"),
        ({"truncation_direction": "Left"}, "truncation_direction"),
        ({"max_chunks_per_doc": 4}, "max_chunks_per_doc"),
    ],
    ids=str,
)
def test_what_cannot_be_honoured_is_named(starters, fault, param):
    assert starters.refusal(PATH, **{"query": QUERY, "documents": ["a"]} | fault)["param"] == param
