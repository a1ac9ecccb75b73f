"""Making batches and reading their results, through OpenAI's SDK."""

import json

from tests.support import wait_for

COMPLETIONS = "/v1/completions"
ENDINGS = ("completed", "failed", "expired", "cancelled")


def line(custom_id, url=COMPLETIONS, **body):
    return json.dumps({"custom_id": str(custom_id), "method": "POST", "url": url, "body": body})


def prompts(count, **body):
    body = {"max_tokens": 2, "ignore_eos": True} | body
    return [line(at, prompt=f"a {at}", **body) for at in range(count)]


def upload(client, lines, **more):
    content = lines if isinstance(lines, bytes) else "\n".join(lines).encode()
    return client.files.create(file=("in.jsonl", content), purpose="batch", **more)


def start(client, lines, endpoint=COMPLETIONS, completion_window="24h", **more):
    file = upload(client, lines)
    return client.batches.create(
        input_file_id=file.id, endpoint=endpoint, completion_window=completion_window, **more
    )


def when(client, batch, condition):
    def look():
        return condition(latest := client.batches.retrieve(batch.id)) and latest

    return wait_for(look, seconds=120)


def ended(client, batch):
    return when(client, batch, lambda batch: batch.status in ENDINGS)


def answered(client, batch, least):
    return when(client, batch, lambda batch: batch.request_counts.completed >= least)


def results(client, file_id):
    return [json.loads(each) for each in client.files.content(file_id).content.splitlines()]


def numbers(client, file_id):
    return [result["line"] for result in results(client, file_id)]
