"""A mistake on the command line is answered with what to do instead."""

import pytest

from corral.cli.serve_flags import advice_on_flags
from tests.support import wait_for
from tests.tiny_server import loaded

OWN = {"--ctx-size": True, "--port": True, "--log-format": True, "--api-key": True}


@pytest.mark.parametrize(
    ("typed", "advice"),
    [
        ("-ngl 99", "Set n_gpu_layers = 99 for the model."),
        ("--n-gpu-layers=all", "Set n_gpu_layers = -1 for the model."),
        ("-ngl auto", "Set n_gpu_layers for the model."),
        ("-c 4096", "Use --ctx-size."),
        ("--ctx_size 4096", "Use --ctx-size."),
        ("--prot 1", "Use --port."),
        ("-fa", 'Set flash_attn_type = "on" for the model.'),
        ("-fa off", 'Set flash_attn_type = "off" for the model.'),
        ("-ctk q8_0", 'Set cache_type_k = "q8_0" for the model.'),
        ("--top-k -1", "Set top_k = -1 for the model."),
        ("--temp 0.6", "Set temperature = 0.6 for the model."),
        ("-dev CUDA0,CUDA1", 'Set devices = ["CUDA0", "CUDA1"] for the model.'),
        ("--cache-ram 8192", 'Set cache_ram = "8192MiB" for the model.'),
        ("-dev none", 'Set devices = ["CPU"] for the model.'),
        ("-C 3", 'Set cpu_mask = "0x3" for the model.'),
        ('--chat-template-kwargs {"a":false}', 'Set chat_template_kwargs = {"a" = false} for'),
        ("--reasoning off", "Set enable_thinking = false for the model."),
        ("--reasoning auto", "Set enable_thinking for the model."),
        ("--mlock m.gguf", "Set use_mlock = true for the model."),
        ("--no-mmap", "Set use_mmap = false for the model."),
        ("--chat-template chatml", "Set chat_template for the model."),
        ("-md small.gguf", 'Set model_draft = "small.gguf" for the model.'),
        ("--log-jsonl", "Use --log-format json."),
        ("-v", "Set CORRAL_LOG_LEVEL=debug, or log_level in the config file."),
        ("-hf org/m:Q8_0", "`NAME=ORG/REPO:QUANT`"),
        ("-m m.gguf", "`corral serve NAME=FILE`"),
        ("--jinja", "Not needed: it is always on."),
        ("--spec-draft-n-max 8", "Not needed: corral tunes its drafts"),
        ("--no-jinja", "corral has no such setting."),
        ("--top-a 1", "corral has no such setting."),
    ],
)
def test_a_flag_of_llama_servers_gets_its_setting(typed, advice):
    _, line, *_ = advice_on_flags(typed.split(), OWN).splitlines()
    assert advice in line


def test_values_and_what_follows_two_dashes_are_no_flags():
    assert advice_on_flags(["--api-key", "-ngl", "--port=-1", "m", "--", "-c"], OWN) is None


def test_unknown_flags_are_all_answered_at_once_and_so_are_commands(shell):
    last = shell.run("serve", "-m", "m.gguf", "--port", 0, "-ngl", 99, status=2)
    assert last.startswith("A model's settings go under [models.NAME]")
    assert shell.run("lsit", status=2).endswith("Did you mean list?")
    assert "hf upload" in shell.run("push", status=2)
    assert shell.run("--version").startswith("corral 0.")


def test_commands_take_names_from_the_running_server_and_words_for_a_prompt(shell, gguf):
    tables = (
        f'[models.{name}]\nsource = "{gguf}"\nctx_size = {size}\nload_on_startup = false\n'
        for name, size in (("first", 64), ("chat", 128))
    )
    with shell.serving("".join(tables)) as server:
        shell.run("chat", "Name a fruit")
        assert loaded(server) == {"first"}
        refusal = shell.run("chat", "Name", "a", "fruit", status=1)
        assert "This server has: first, chat. Without a model, quote a prompt" in refusal
        assert "does not exist" in shell.run("chat", "./my models/m", "Hi", status=1)

        shown = shell.json("show", "chat")
        assert (shown["architecture"], shown["server"]["status"]) == ("llama", "unloaded")
        assert "with a context of 64 tokens" in shell.run("show", "first")
    assert "corral pull HuggingFaceTB/SmolLM2" in shell.run("show", "chat", status=1)
    shell.run("pull", gguf)
    assert shell.run("show", "lama", status=1).endswith("Did you mean llama?")
    assert shell.run("rm", "Llama", status=1).endswith("Did you mean llama?")


def test_a_command_borrows_no_named_key_and_takes_several_lines_for_a_prompt(shell, gguf):
    keys = '[keys.ann]\nkey = "of-ann"\n[keys.bob]\nkey = "of-bob"\n'
    config = ("--config", "corral.toml")
    with shell.serving(f'{keys}[models.own]\nsource = "{gguf}"\nmax_tokens = 2') as server:
        for command in (("chat", "Name a fruit"), ("launch", "codex", "--dry-run")):
            assert shell.run(*command, *config, status=1).endswith("Give yours with --api-key.")
        shell.run("chat", "Name\na fruit", "--api-key", "of-bob", *config)
        wait_for(lambda: "key=bob model=own" in server.log)
        assert "key=ann" not in server.log


def test_commands_know_an_alias_without_a_server(shell, gguf):
    (config := shell.folder / "corral.toml").write_text(
        f'[models.own]\nsource = "{gguf}"\naliases = ["gpt-4o"]'
    )
    assert shell.json("show", "gpt-4o", "--config", config)["path"] == str(gguf)
    assert shell.json("pull", "gpt-4o", "--config", config)[0]["path"] == str(gguf)
