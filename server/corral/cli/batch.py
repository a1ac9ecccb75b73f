"""`batch`: run a file of requests as a batch, on the running server or on one of its own."""

import hashlib
import heapq
import json
import secrets
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, get_args

import httpx
import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from typer import Argument, Option

from corral.api.openai.batches.lines import Request, read_requests
from corral.api.openai.batches.shapes import Ending, Endpoint
from corral.cli.arguments import Config, Key, Url, settings_from
from corral.cli.client import connect, read_json
from corral.cli.output import note, printable
from corral.cli.private_server import is_served, private_server
from corral.config.settings import Settings
from corral.errors import CorralError, InvalidRequest
from corral.service.background import hash_of_models

_POLL_SECONDS = 0.25
_ERRORS_SHOWN = 5
_LINES_SEARCHED = 1000
"""How many lines are searched for a url. A file of another kind need not be read to its end."""


def batch(
    file: Annotated[Path, Argument(help="JSONL in the format of OpenAI's Batch API.")],
    output: Annotated[
        Path | None,
        Option("--output", "-o", help="Where the results go.", show_default="NAME.results.jsonl"),
    ] = None,
    cancel: Annotated[
        bool, Option("--cancel", help="End this file's batch, and save its results so far.")
    ] = False,
    url: Url = None,
    api_key: Key = None,
    config: Config = None,
) -> None:
    """If it is interrupted, the same command goes on from there."""
    if file.exists() and not file.is_file():
        raise InvalidRequest(f"{file} is not a regular file.")
    with file.open("rb") as content:
        digest = hashlib.file_digest(content, "sha256").hexdigest()
    endpoint, output = _endpoint_of(file), _checked_output(file, output)
    with _server(settings_from(config), digest, url, api_key) as client:
        if not (found := _uncollected(client, digest)) and cancel:
            raise InvalidRequest(f"No batch of {file} is running.")
        job = found or _start(client, file, digest, endpoint)
        if cancel and job["status"] in ("validating", "in_progress"):
            read_json(client.post(f"/v1/batches/{job['id']}/cancel"))
        try:
            job = _follow(client, job, file.name)
        except KeyboardInterrupt:
            note("The batch is kept. Run this command again to go on, or add --cancel to end it.")
            raise
        _collect(client, job, output)
    if job["status"] != "completed" or job["request_counts"]["failed"]:
        raise typer.Exit(1)


def _endpoint_of(file: Path) -> str:
    """A batch has one endpoint, which is the first that a line names."""
    endpoints: tuple[str, ...] = get_args(Endpoint)
    cause = ""
    for request in islice(read_requests(file), _LINES_SEARCHED):
        if not isinstance(request, Request):
            cause = cause or f"Line {request.number}: {request.error.message} "
        elif request.url and request.url in endpoints:
            return request.url
    raise InvalidRequest(f"{cause}{file} has no request with a url of {', '.join(endpoints)}.")


def _checked_output(file: Path, given: Path | None) -> Path:
    output = given or file.with_suffix(".results.jsonl")
    if output.exists() and output.samefile(file):
        raise InvalidRequest("The results would overwrite the requests. Give another --output.")
    if not given and output.exists() and output.stat().st_size:
        raise InvalidRequest(f"{output} exists. Name it with --output to overwrite it.")
    existed = output.exists()
    output.open("ab").close()  # A path that cannot be written fails now, and not after the work.
    if not existed:
        output.unlink()
    return output


def _server(
    settings: Settings, digest: str, url: str | None, key: str | None
) -> AbstractContextManager[httpx.Client]:
    if url or is_served(settings, key):
        return connect(settings, url, key)
    note("No server is running, so one is started for this batch alone.")
    # The same file and models get the same key, so this server resumes that batch and no other.
    identity = _secret(settings) + digest + hash_of_models(settings)
    key = hashlib.sha256(identity.encode()).hexdigest()
    lazy = {"load_on_startup": False, "pinned": False}
    models = {name: model.model_copy(update=lazy) for name, model in settings.models.items()}
    return private_server(settings.model_copy(update={"models": models}), key)


def _secret(settings: Settings) -> str:
    """It keeps others on this machine, who may know the file, from working out the key."""
    path = settings.home / "batches" / "secret"
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    path.touch(0o600)
    if not path.stat().st_size:
        path.write_text(secrets.token_hex())
    return path.read_text()


def _uncollected(client: httpx.Client, digest: str) -> Any:
    """This file's batch from an earlier run. Collecting a batch's results deletes its input."""
    after = ""
    while True:
        page = read_json(client.get("/v1/batches", params={"after": after, "limit": 100}))
        for job in page["data"]:
            is_ours = (job["metadata"] or {}).get("corral_batch_sha256") == digest
            if is_ours and client.get(f"/v1/files/{job['input_file_id']}").status_code != 404:
                return job
        if not page["has_more"]:
            return None
        after = page["last_id"]


def _start(client: httpx.Client, file: Path, digest: str, endpoint: str) -> Any:
    with file.open("rb") as content:
        form = {"file": (printable(file.name).encode(errors="replace").decode(), content)}
        uploaded = read_json(client.post("/v1/files", data={"purpose": "batch"}, files=form))
    body = {"input_file_id": uploaded["id"], "endpoint": endpoint, "completion_window": "30d"}
    body["metadata"] = {"corral_batch_sha256": digest}
    return read_json(client.post("/v1/batches", json=body))


def _follow(client: httpx.Client, job: Any, name: str) -> Any:
    columns = *Progress.get_default_columns()[1:], MofNCompleteColumn()
    console, shown = Console(stderr=True, markup=False, highlight=False), list[str]()
    with Progress(*columns, console=console, disable=not console.is_terminal) as progress:
        bar = progress.add_task(name, total=None)
        while job["status"] not in get_args(Ending):
            if (reasons := _reasons(job)) and reasons != shown:
                console.print(printable(f"Waiting: {reasons[0]}"))
                shown = reasons
            time.sleep(_POLL_SECONDS)
            job = read_json(client.get(f"/v1/batches/{job['id']}"))
            if total := (counts := job["request_counts"])["total"]:
                progress.update(bar, total=total, completed=counts["completed"] + counts["failed"])
    return job


def _collect(client: httpx.Client, job: Any, output: Path) -> None:
    """Save all results in the order of their requests, and then delete the server's copies."""
    ids = list(filter(None, (job["output_file_id"], job["error_file_id"])))
    problems, counts = _reasons(job)[:_ERRORS_SHOWN], job["request_counts"]
    if ids:
        with output.open("wb") as target:
            parts = (_results(client, file_id) for file_id in ids)
            for result, text in heapq.merge(*parts, key=lambda each: each[0]["line"]):
                target.write(text)
                if len(problems) < _ERRORS_SHOWN and (problem := _problem(result)):
                    problems.append(problem)
    for file_id in (job["input_file_id"], *ids):
        with suppress(CorralError):  # The same command, run twice at once, may have been first.
            read_json(client.delete(f"/v1/files/{file_id}"))
    for problem in problems:
        note(problem)
    summary = f"{counts['completed']:,} answered, {counts['failed']:,} failed"
    note(f"{job['status'].capitalize()}: {summary}." + f" The results are in {output}." * bool(ids))


def _results(client: httpx.Client, file_id: str) -> Iterator[tuple[Any, bytes]]:
    with client.stream("GET", f"/v1/files/{file_id}/content") as response:
        if not response.is_success:
            read_json(response)
        unread = bytearray()
        for data in response.iter_bytes():
            unread += data
            if b"\n" in data:
                *lines, unread = unread.split(b"\n")
                yield from ((json.loads(line), bytes(line + b"\n")) for line in lines)


def _problem(result: Any) -> str | None:
    if error := result["error"]:
        return None if error["code"] == "batch_cancelled" else str(error["message"])
    if (response := result["response"])["status_code"] == 200:
        return None
    return f"Line {result['line']}: {response['body']['error']['message']}"


def _reasons(job: Any) -> list[str]:
    return [error["message"] for error in job["errors"]["data"]] if job["errors"] else []
