"""Requests made up from the OpenAPI spec, sound or not. None may be answered with a 5xx.

`FUZZ_EXAMPLES=500 pytest tests/api/core/test_schemathesis.py` searches for longer.
"""

import os

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from schemathesis.checks import not_a_server_error

from tests.tiny_server import serve_tiny

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", 3))
MODELS = ("chat", "embed", "rerank")
_DISRUPTIVE = r"^/models/(load|unload|sse)|^/api/(pull|delete)"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve_tiny(tmp_path_factory.mktemp("fuzzed"), models=MODELS, ctx_size=256) as server:
        yield server


def test_no_request_from_the_spec_fails_the_server(server):
    spec = schemathesis.openapi.from_dict(server.http.get("/openapi.json").json())
    operations = [each.ok() for each in spec.exclude(path_regex=_DISRUPTIVE).get_all_operations()]
    workers = set(server.workers)
    for operation in operations:

        @settings(
            max_examples=EXAMPLES, suppress_health_check=list(HealthCheck), phases=[Phase.generate]
        )
        @given(operation.as_strategy())
        def ask(case):
            if isinstance(case.body, dict):  # A made-up name would get no further than a 404.
                case.body.pop("model", None)
            case.call_and_validate(str(server.http.base_url), checks=[not_a_server_error])

        ask()
    assert set(server.workers) == workers
    assert "Traceback" not in server.log
