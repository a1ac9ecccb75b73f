"""`python tests/backends/whisper/make_reference.py` records what transformers predicts.

It needs torch and transformers, so run it in an environment of its own.
"""

import json
from pathlib import Path

import numpy as np

REFERENCE = Path(__file__).with_name("reference.json")
TOKENS = [50258, 50259, 50359, 50364, 440, 5503, 486, 312]


def sound():
    """Seven seconds of a buzz that rises and pulses."""
    time = np.arange(7 * 16_000) / 16_000
    buzz = (110 * time + 15 * time**2) % 1 - 0.5
    return (0.4 * buzz * np.sin(5 * time) ** 2).astype(np.float32)


if __name__ == "__main__":
    import torch
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    processor = WhisperProcessor.from_pretrained("openai/whisper-tiny")
    model = WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    features = processor(sound(), sampling_rate=16_000, return_tensors="pt").input_features
    logits = model(features, decoder_input_ids=torch.tensor([TOKENS])).logits[0]
    best = logits.log_softmax(-1).topk(4)
    recorded = {
        "tokens": best.indices.tolist(),
        "logprobs": best.values.double().round(decimals=4).tolist(),
    }
    REFERENCE.write_text(json.dumps(recorded) + "\n")
