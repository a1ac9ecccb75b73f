"""A batch's lines are its key's work."""

from tests.api.openai.batches.jobs import ended, line, prompts, start
from tests.support import wait_for
from tests.teams import ADMIN, reload, serve_team
from tests.tiny_models import write_model
from tests.tiny_server import ENDLESS, ask, states


def test_lines_count_as_usage_but_not_toward_limits_and_stop_with_their_key(tmp_path):
    chat = {"source": write_model(tmp_path, "llama"), "n_threads": 1, "ctx_size": 256}
    without_ann = {"admin_key": ADMIN, "models": {"chat": chat}, "api_key": ["other"]}
    with_ann = without_ann | {"keys": {"ann": {"key": "ann", "requests_per_minute": 1}}}
    with serve_team(tmp_path, with_ann) as server:
        ann = server.openai.with_options(api_key="ann")
        usage = ended(ann, start(ann, prompts(30))).usage
        (row,) = server.http.get("/usage", params={"key": "ann"}).json()["data"]
        counted = row["requests"], row["prompt_tokens"], row["completion_tokens"]
        assert counted == (30, usage.input_tokens, 60)
        ask(server, "chat")
        first_tokens = 'corral_time_to_first_token_seconds_count{model="chat"} 1.0'
        assert first_tokens in server.http.get("/metrics").text

        batch = start(ann, [line(at, **ENDLESS) for at in range(300)])
        wait_for(lambda: states(server, "chat"))
        reload(server, without_ann)
        wait_for(lambda: not states(server, "chat"))
        reload(server, with_ann)
        wait_for(lambda: states(server, "chat"))
        assert ann.batches.retrieve(batch.id).request_counts.failed == 0
