from corral.modelinfo.header import Header
from corral.modelinfo.model_file import read_prompts


def test_prompts_are_found_under_the_key_that_stored_imports_have():
    header = Header({"corral.embedding_prompts": '{"prompts": {"query": "ask: "}}'}, {})
    assert read_prompts(header).text("query") == "ask: "
