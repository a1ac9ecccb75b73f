"""Finding a drafter among the files on the machine."""

from pathlib import Path

import gguf
import pytest

from corral.config.settings import Settings
from corral.modelinfo import drafters
from corral.pool.drafters import add_drafter
from corral.protocol import Load
from tests.counting import count_along_the_cycle, drafts_in_counting
from tests.engine.probing import serve_eager_to_draft
from tests.store.pulling import pull
from tests.tiny_models import write_model

CONFIG = """
[models]
large = { source = "qwen3moe.gguf", n_threads = 1 }
alone = { source = "qwen3moe.gguf", n_threads = 1, model_draft = false }
small = { source = "small/llama.gguf", load_on_startup = false }
"""


def write_small(folder, name="small", layers=1, pooled=False, edit=lambda tensors: None, **options):
    """With one layer, it has a ninth of the weights of the tiny qwen3moe."""

    def extend(writer):
        writer.add_block_count(layers)
        if pooled:
            writer.add_pooling_type(gguf.PoolingType.LAST)

    def cut(tensors):
        for tensor in [each for each in tensors if each.startswith("blk.")]:
            if int(tensor.split(".")[1]) >= layers:
                del tensors[tensor]
        edit(tensors)

    (folder / name).mkdir()
    return write_model(folder / name, "llama", extend=extend, edit=cut, **options)


def drafter_of(folder, path, source=None, served=()):
    spec, source = Load(str(path), name="large"), str(source or path)
    models = {f"model{at}": {"source": str(each)} for at, each in enumerate([source, *served])}
    add_drafter(spec, source, Settings(home=folder / "home", models=models))
    assert spec.draft_is_optional == bool(spec.draft_path)
    return spec.draft_path and Path(spec.draft_path).resolve()


def test_a_served_sibling_drafts_unless_model_draft_is_false(tmp_path):
    write_model(tmp_path, "qwen3moe", edit=count_along_the_cycle)
    write_small(tmp_path, edit=count_along_the_cycle)
    with serve_eager_to_draft(tmp_path, CONFIG) as server:
        assert drafts_in_counting(server, "large")[1] >= 42
        assert drafts_in_counting(server, "alone")[1] == 0
        assert "large: small drafts for it" in server.log


def test_a_pulled_sibling_is_chosen_and_one_that_chats_comes_first(tmp_path):
    large, base = write_model(tmp_path, "qwen3moe"), write_small(tmp_path, "base", template="")
    pull(tmp_path, base)
    assert drafter_of(tmp_path, large) == base
    pull(tmp_path, chatting := write_small(tmp_path, layers=2))
    assert drafter_of(tmp_path, large) == chatting


def test_models_that_cannot_draft_are_passed_over(tmp_path):
    respelt, damaged = write_small(tmp_path, "respelt"), write_small(tmp_path, "damaged")
    respelt.write_bytes(respelt.read_bytes().replace(b"<0x80>", b"<0y80>"))
    damaged.write_bytes(damaged.read_bytes()[:-100])
    others = [
        *(respelt, damaged, write_model(tmp_path, "mtp-qwen35")),
        write_small(tmp_path, "embedder", pooled=True),
        write_small(tmp_path, "wordy", vocab_size=600),
        write_small(tmp_path, "too-large", layers=3),
    ]
    assert drafter_of(tmp_path, write_model(tmp_path, "qwen3moe"), served=others) is None


def test_the_log_says_what_to_pull_until_a_sibling_is_there(tmp_path, monkeypatch, caplog):
    sibling = drafters._Sibling("org/small", 60_000)
    monkeypatch.setitem(drafters._SIBLINGS, ("qwen3moe", "default"), sibling)
    large = write_model(tmp_path, "qwen3moe")
    with caplog.at_level("INFO", "corral"):
        drafter_of(tmp_path, large)
        drafter_of(tmp_path, large, served=[write_small(tmp_path)])
    assert caplog.text.count("`corral pull org/small`") == 1


@pytest.mark.parametrize("is_whole", [True, False])
def test_a_head_comes_before_a_sibling_unless_it_is_damaged(tmp_path, caplog, is_whole):
    def shrink(tensors):
        """A sibling of the tiny gemma4 has no room for a feed-forward layer."""
        for name in ("up", "gate", "down"):
            del tensors[f"blk.0.ffn_{name}.weight"]

    (folder := tmp_path / "gemma").mkdir()
    large = write_model(folder, "gemma4")
    small = write_small(tmp_path, edit=shrink)
    head = write_model(folder, "gemma4-assistant").rename(folder / "mtp-gemma4.gguf")
    if not is_whole:
        head.write_bytes(head.read_bytes()[:-100])
    assert drafter_of(tmp_path, large, folder, [small]) == (head if is_whole else small)
    assert caplog.text.count("its draft head is left out") == (not is_whole)
