from corral.modelinfo.embedding_prompts import read_prompts
from corral.modelinfo.header import Header


def test_prompts_are_found_under_the_key_that_stored_imports_have():
    header = Header({"corral.embedding_prompts": '{"prompts": {"query": "ask: "}}'}, {})
    assert read_prompts(header).text("query") == "ask: "
