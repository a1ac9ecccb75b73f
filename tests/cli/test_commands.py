"""Every command but `serve`, as a user runs it."""

import json
import os
import pty
import re
import resource
import select
import signal
import subprocess
import sys

import pytest

from corral.config.sources import Folder
from corral.store.fetch import fetch
from tests.store import tiny
from tests.support import CORRAL, environment, serve, wait_for
from tests.tiny_voices import write_piper


def test_a_pulled_model_is_listed_shown_and_removed_and_the_users_files_stay(shell, gguf):
    folder = tiny.QWEN2.write(shell.folder / "mine")
    theirs = set(shell.files("."))
    assert shell.run("pull", "mine:F16", gguf) == "mine:F16 is ready.\nllama is ready.\n"
    header, *rows = (re.split(r"\s{3,}", line) for line in shell.run("list").splitlines())
    assert (header[:2], [row[0] for row in rows]) == (["NAME", "TYPE"], ["llama", "mine:F16"])

    folder.rename(shell.folder / "moved")
    shown = shell.json("show", "mine:F16")
    assert (shown["architecture"], shown["weight_type"], shown["fits"]) == ("qwen2", "F16", True)
    (shell.folder / "moved").rename(folder)

    assert "no model named absent" in shell.run("rm", "llama", "absent", status=1)
    removed = shell.json("rm", "llama:latest", "mine:F16")
    assert [(bool(each["freed"]), each["kept"]) for each in removed] == [
        (False, [str(gguf)]),
        (True, []),
    ]
    assert set(shell.files(".")) == theirs


def test_what_was_only_served_is_listed_by_its_source_until_it_is_pulled(shell):
    folder = tiny.QWEN2.write(shell.folder / "private")
    fetch(Folder(folder), shell.folder / "home")
    assert re.search(rf"{folder} .* no$", shell.run("list").strip())
    assert shell.run("pull", "private") == "private is ready.\n"
    assert [card["name"] for card in shell.json("list") if card["pulled_at"]] == ["private"]

    fetch(Folder(folder, "F16"), shell.folder / "home")
    shell.run("rm", "./private:F16", "private")
    assert shell.json("list") == []


def test_rm_deletes_the_downloads_that_corral_made_and_no_others(shell, gguf):
    shell.hub.repositories["org/m"] = {
        "m-Q8_0.gguf": gguf.read_bytes(),
        "m-F16.gguf": gguf.read_bytes() + b"\0",
    }
    download = "from huggingface_hub import hf_hub_download as get; get('org/m', 'm-F16.gguf')"
    subprocess.run([sys.executable, "-c", download], env=environment(**shell.variables), check=True)
    another_programs = set(shell.files("hf"))

    names = [card["name"] for card in shell.json("pull", "org/m:Q8_0", "org/m:F16")]
    assert set(shell.files("hf")) > another_programs
    assert "m-F16.gguf, which corral did not fetch" in shell.run("rm", *names)
    assert set(shell.files("hf")) == another_programs
    assert shell.json("list") == []


def test_a_download_that_fills_the_disk_is_one_line_and_leaves_nothing(shell, gguf):
    shell.hub.repositories["org/m"] = {"m-Q8_0.gguf": gguf.read_bytes()}

    def little_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    line = shell.run("pull", "org/m", status=1, preexec_fn=little_room)
    assert "Cannot save m-Q8_0.gguf in the Hugging Face cache: File too large" in line
    assert (shell.files("hf"), shell.json("list")) == ([], [])


def test_ctrl_c_ends_a_download_quietly_and_leaves_nothing(shell):
    shell.hub.repositories["org/m"], shell.hub.stalls = {"m-Q8_0.gguf": bytes(24 * 2**20)}, True
    command, variables = [CORRAL, "pull", "org/m"], environment(**shell.variables)
    with subprocess.Popen(command, env=variables, stderr=subprocess.PIPE, text=True) as pull:
        wait_for(lambda: shell.files("hf"))
        pull.send_signal(signal.SIGINT)
        assert "Traceback" not in pull.stderr.read()
    assert (pull.returncode, shell.files("hf")) == (130, [])


def test_show_counts_adapters_and_drafts_and_leaves_out_what_a_voice_lacks(shell, gguf):
    own = f'source = "{gguf.name}"'
    beside = f'model_draft = "{gguf.name}"\nlora_list = [{{ {own} }}]'
    (shell.folder / "c.toml").write_text(f"[models.a]\n{own}\n[models.b]\n{own}\n{beside}")
    a, b = (shell.json("show", name, "--config", "c.toml")["memory_needed"] for name in "ab")
    assert b - a == pytest.approx(2 * gguf.stat().st_size, rel=0.05)
    shown = shell.run("show", write_piper(shell.folder))
    assert "speak" in shown
    assert not re.search("Parameters|Context|Dimensions", shown)


def test_show_says_what_does_not_fit_and_fetches_nothing(shell, gguf):
    (shell.folder / "c.toml").write_text(f'[models.m]\nsource = "{gguf.name}"\nkv_size = 16777216')
    assert re.search(
        r"Fits +\w+: it needs at least 40\.2 GiB, and", shell.run("show", "m", "--config", "c.toml")
    )
    assert "corral pull hf.co/org/m" in shell.run("show", "org/m", status=1)
    gguf.write_bytes(b"PK")
    assert "is not a GGUF file" in shell.run("pull", gguf, status=1)


def test_devices(shell):
    assert "cpu" in [device["kind"] for device in shell.json("devices")]


def test_bench_measures_each_batch_size(shell, gguf):
    sizes = ("--batch", 3, "--batch", 1, "--prompt-tokens", 20, "--output-tokens", 4)
    results = shell.json("bench", gguf, *sizes)["results"]
    assert [result["batch"] for result in results] == [1, 3]
    assert all(r["prompt_per_second"] > 0 and r["predicted_per_second"] > 0 for r in results)
    assert "context of 1024" in shell.run("bench", gguf, "--prompt-tokens", 2000, status=1)


def test_ps_lists_what_the_server_has_loaded(shell, starters):
    running = shell.json("ps", "--url", starters.http.base_url)
    assert [(each["name"], each["pinned"]) for each in running][:2] == [
        ("chat", True),
        ("embed", True),
    ]
    assert "No server answers at" in shell.run("ps", status=1)


def test_chat_without_a_server_starts_its_own(shell, gguf):
    table = f'source = "{gguf.name}"\nctx_size = 64\nn_threads = 1\nseed = 1\nignore_eos = true'
    template = 'chat_template = "{{ messages[0].content }}"'
    (shell.folder / "c.toml").write_text(f"[models.m]\n{table}\n{template}")
    reply = shell.run("chat", "m", "Read", "--config", "c.toml", text="this")
    assert reply.strip()
    assert not re.search(r"[\x00-\x08\x1b]", reply)
    gguf.write_bytes(b"PK")
    assert "is not a GGUF file" in shell.run("chat", gguf, "Hi", status=1)


def test_a_chat_in_a_terminal_remembers_and_survives_ctrl_c(starters):
    ours, theirs = pty.openpty()
    command = [CORRAL, "chat", "--url", str(starters.http.base_url)]
    ends = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    chat = subprocess.Popen(command, env=environment(), **ends)

    def read_until(end):
        text = b""
        while end not in text:
            assert select.select([ours], [], [], 60)[0], text
            text += os.read(ours, 4096)

    def prompt_length(line):
        """Sends it, and waits for the server to count the prompt."""
        before = starters.slots()["totals"]["prompt_tokens"]
        os.write(ours, line)
        return wait_for(lambda: starters.slots()["totals"]["prompt_tokens"] - before)

    try:
        read_until(b">>> ")
        first = prompt_length(b"Write a very long story.\n")
        wait_for(lambda: all(r["tokens_generated"] > 3 for r in starters.slots()["requests"]))
        chat.send_signal(signal.SIGINT)
        read_until(b">>> ")
        wait_for(lambda: not starters.slots()["requests"], seconds=10)
        assert prompt_length(b'"""Go\non."""\n') > first
    finally:
        chat.kill()
        chat.wait()
        os.close(ours)
        os.close(theirs)


def test_serve_ends_its_opening_with_a_request_that_works(gguf):
    with serve(f"it's={gguf}", "--api-key", "sesame", "--ctx-size", 64) as server:
        example = wait_for(lambda: re.search(r"Try: (.*)\n", server.log))[1]
        assert re.search(
            r"it's: chat, complete, decide on CPU; 1 MiB of \w+, 64 tokens", server.log
        )
        reply = subprocess.check_output(f"KEY=sesame; {example} -s", shell=True)
        assert json.loads(reply)["model"] == "it's"


def test_the_shell_completes_commands_and_models(shell, gguf):
    def completions(line):
        asking = {"_CORRAL_COMPLETE": "complete_bash", "COMP_WORDS": line}
        return shell.run(env=asking | {"COMP_CWORD": str(line.count(" "))}).split()

    shell.run("pull", gguf)
    assert (completions("corral pu"), completions("corral rm l")) == (["pull"], ["llama"])


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", CORRAL, "--help"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert not re.search(r"\| +(pydantic|fastapi|httpx|rich|asyncio)$", imports, re.MULTILINE)
