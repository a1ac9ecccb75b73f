"""What a generator needs beside its weights: chat templates and sampling defaults."""

from pathlib import PurePosixPath

from gguf import GGUFWriter

from corral.store.importer.checkpoint import Checkpoint, Json

_DEFAULT_TEMPLATE = "chat_template.jinja"
_OTHER_TEMPLATES = "additional_chat_templates/*.jinja"


def write_chat_templates(writer: GGUFWriter, checkpoint: Checkpoint, settings: Json) -> None:
    """Template files win over tokenizer_config.json, as in transformers."""
    templates = [
        {
            "name": "default" if name == _DEFAULT_TEMPLATE else PurePosixPath(name).stem,
            "template": checkpoint.path(name).read_text(encoding="utf-8"),
        }
        for name in sorted(checkpoint.files.names)
        if name == _DEFAULT_TEMPLATE or PurePosixPath(name).match(_OTHER_TEMPLATES)
    ]
    processor = checkpoint.read_optional("chat_template.json")
    if found := templates or (settings | processor).get("chat_template"):
        writer.add_chat_template(found)


def write_sampling_defaults(writer: GGUFWriter, checkpoint: Checkpoint) -> None:
    config = checkpoint.read_optional("generation_config.json")
    if config.get("do_sample") is False:
        config["temperature"] = 0.0
    for key, write in (
        ("temperature", writer.add_sampling_temp),
        ("top_k", writer.add_sampling_top_k),
        ("top_p", writer.add_sampling_top_p),
        ("min_p", writer.add_sampling_min_p),
        ("repetition_penalty", writer.add_sampling_penalty_repeat),
    ):
        if config.get(key) is not None:
            write(config[key])
