"""Writes reference.json: what transformers computes for the parity tests' inputs.

Run `python -m tests.store.make_reference` from the repository's root, in an environment of its
own with torch, transformers and sentence-transformers.
"""

import json
import tempfile
from pathlib import Path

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


def prompt_logprobs(model):
    ids = AutoTokenizer.from_pretrained(model)(texts.PROMPT, return_tensors="pt").input_ids
    logits = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)(ids).logits
    logprobs = logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])
    return {"prompt": ids[0].tolist(), "logprobs": rounded(logprobs.ravel())}


def embeddings(model, passages):
    encoder = sentence_transformers.SentenceTransformer(model, model_kwargs={"dtype": "float32"})
    encoder.max_seq_length = 512  # corral reads all that the model has positions for.
    return [rounded(encoder.encode(text, normalize_embeddings=True)) for text in passages]


def rerank_logits(model, passages):
    tokenizer = AutoTokenizer.from_pretrained(model)
    scorer = AutoModelForSequenceClassification.from_pretrained(model)
    return [
        rounded(scorer(**tokenizer(query, text, return_tensors="pt")).logits for text in passages)
        for query in texts.QUERIES
    ]


def rounded(values):
    return [round(float(value), 4) for value in values]


def compute(scratch):
    checkpoints = tiny.ALL | {"xlmr-vocabulary": tiny.with_real_xlmr_vocabulary()}
    folders = {name: str(model.write(scratch / name)) for name, model in checkpoints.items()}
    models = {"chat": CHAT, "embed": EMBED, "rerank": RERANK} | folders

    yield "versions", {m.__name__: m.__version__ for m in (transformers, sentence_transformers)}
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


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, torch.inference_mode():
        lines = [
            f'"{key}":{json.dumps(value, separators=(",", ":"))}'
            for key, value in compute(Path(scratch))
        ]
    Path(__file__).with_name("reference.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
