"""Writes reference.json: what transformers computes for the parity tests' inputs.

Run `python -m tests.store.make_reference` from the repository's root, in an environment of its
own with torch, transformers, sentence-transformers and peft.
"""

import json
import tempfile
from pathlib import Path

import peft
import sentence_transformers
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from tests.store import texts, tiny

CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBED = "sentence-transformers/all-MiniLM-L6-v2"
RERANK = "cross-encoder/ms-marco-MiniLM-L6-v2"


def token_ids(model):
    # For SmolLM2, AutoTokenizer drops the digit splitting in tokenizer.json since transformers 5.
    loader = transformers.TokenizersBackend if model == CHAT else AutoTokenizer
    return loader.from_pretrained(model)(texts.AWKWARD).input_ids


def prompt_logprobs(model, adapter=None):
    ids = AutoTokenizer.from_pretrained(model)(texts.PROMPT, return_tensors="pt").input_ids
    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    if adapter:
        network = peft.PeftModel.from_pretrained(network, adapter).merge_and_unload()
    logits = network(ids).logits
    logprobs = logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])
    return {"prompt": ids[0].tolist(), "logprobs": rounded(logprobs.ravel())}


def embeddings(model, passages, positions=512):
    encoder = sentence_transformers.SentenceTransformer(model, model_kwargs={"dtype": "float32"})
    encoder.max_seq_length = positions  # corral reads all that the model has positions for.
    return [rounded(encoder.encode(text, normalize_embeddings=True)) for text in passages]


def rerank_logits(model, passages):
    tokenizer = AutoTokenizer.from_pretrained(model)
    scorer = AutoModelForSequenceClassification.from_pretrained(model)
    return [
        rounded(scorer(**tokenizer(query, text, return_tensors="pt")).logits for text in passages)
        for query in texts.QUERIES
    ]


def judged_logits(model, passages):
    """Yes minus no, after the prompt on Qwen3-Reranker's model card."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    judge = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    yes, no = tokenizer.convert_tokens_to_ids(["yes", "no"])

    def score(query, document):
        prompt = (
            "<|im_start|>system\nJudge whether the Document meets the requirements based on the "
            'Query and the Instruct provided. Note that the answer can only be "yes" or "no".'
            "<|im_end|>\n<|im_start|>user\n<Instruct>: Given a web search query, retrieve relevant "
            f"passages that answer the query\n<Query>: {query}\n<Document>: {document}<|im_end|>\n"
            "<|im_start|>assistant\n<think>\n\n</think>\n\n"
        )
        logits = judge(**tokenizer(prompt, return_tensors="pt")).logits[0, -1]
        return logits[yes] - logits[no]

    return [rounded(score(query, text) for text in passages) for query in texts.QUERIES]


def picture_embeddings(model):
    network = transformers.AutoModelForImageTextToText.from_pretrained(model).model
    pixels = torch.tensor(tiny.picture()).permute(2, 0, 1)[None] / 127.5 - 1
    return rounded(network.connector(network.vision_model(pixels).last_hidden_state).ravel())


def rounded(values):
    return [round(float(value), 4) for value in values]


def compute(scratch):
    checkpoints = tiny.ALL | {"xlmr-vocabulary": tiny.with_real_xlmr_vocabulary()}
    folders = {name: str(model.write(scratch / name)) for name, model in checkpoints.items()}
    models = {"chat": CHAT, "embed": EMBED, "rerank": RERANK} | folders

    libraries = transformers, sentence_transformers, peft
    yield "versions", {library.__name__: library.__version__ for library in libraries}
    for name, model in models.items():
        yield f"tokens/{name}", token_ids(model)
    for name in ("chat", *tiny.GENERATORS):
        yield f"logprobs/{name}", prompt_logprobs(models[name])
    yield "embeddings/embed", embeddings(EMBED, texts.PASSAGES)
    for name in tiny.EMBEDDERS:
        yield f"embeddings/{name}", embeddings(models[name], texts.SHORT_PASSAGES)
    yield "logits/rerank", rerank_logits(RERANK, texts.PASSAGES)
    for name in tiny.RERANKERS:
        yield f"logits/{name}", rerank_logits(models[name], texts.SHORT_PASSAGES)
    for name in tiny.LONG_EMBEDDERS:
        yield f"embeddings/{name}", embeddings(models[name], texts.WITH_A_LONG_ONE, 2048)
    for name in tiny.JUDGES:
        yield f"logits/{name}", judged_logits(models[name], texts.WITH_A_LONG_ONE)
    for name, adapter in tiny.ADAPTERS.items():
        base = adapter.base.write(scratch / f"{name}-base")
        yield f"logprobs/{name}", prompt_logprobs(base, adapter.write(scratch / name))
    yield "picture/idefics3", picture_embeddings(tiny.IDEFICS3.write(scratch / "idefics3"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, torch.inference_mode():
        lines = [
            f'"{key}":{json.dumps(value, separators=(",", ":"))}'
            for key, value in compute(Path(scratch))
        ]
    Path(__file__).with_name("reference.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
