"""What a killed server left in format 1 opens whole. Never make the sample again or edit it.

`replies.json` has what that server had said of a batch that had ended, and of one half done.
"""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

from corral.config.settings import load_settings
from corral.service.background import hash_of_models
from tests.api.openai.batches.jobs import ended, prompts, results, start
from tests.tiny_server import serve_tiny

SAMPLE = Path(__file__).parents[3] / "samples" / "batches-1"
FAR_OFF = 2**40


def change(folder, statement, *values):
    with closing(sqlite3.connect(folder / "catalog.sqlite3")) as database, database:
        database.execute(statement, values)


def test_files_and_batches_are_as_they_were_and_an_unfinished_one_resumes(tmp_path):
    said = json.loads((SAMPLE / "replies.json").read_text())
    folder = shutil.copytree(SAMPLE / "batches", tmp_path / "home" / "batches")
    change(folder, "UPDATE files SET expires_at = ?", FAR_OFF)
    change(folder, "UPDATE batches SET ended_at = ? WHERE ended_at", FAR_OFF)
    change(folder, "UPDATE batches SET body = json_set(body, '$.expires_at', ?)", FAR_OFF)
    unexpired = {"expires_at": FAR_OFF}
    models, key = ("chat", "later"), 'api_key = ["none"]'
    with serve_tiny(tmp_path, models=models, top=key, ctx_size=256) as server:
        client = server.openai
        files = client.files.list().data
        assert [file.to_dict() for file in files] == [each | unexpired for each in said["files"]]
        assert all(len(client.files.content(file.id).content) == file.bytes for file in files)
        unfinished, _ = batches = client.batches.list().data
        expected = [said["unfinished"] | unexpired, said["ended"] | unexpired]
        assert [batch.to_dict() for batch in batches] == expected

        # The sample's models were in another folder, so this server leaves its batch to others.
        ended(client, start(client, prompts(1)))
        assert client.batches.retrieve(unfinished.id) == unfinished
        settings = load_settings([], {}, tmp_path / "corral.toml", {})
        change(folder, "UPDATE batches SET models = ?", hash_of_models(settings))
        batch = ended(client, unfinished)
        answers = results(client, batch.output_file_id)
    assert ([each["line"] for each in answers], answers[::2]) == ([1, 2, 3, 4], said["results"])
    assert batch.usage.output_tokens == 8
