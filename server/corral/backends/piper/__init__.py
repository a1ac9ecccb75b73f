"""Piper voices on ONNX Runtime, with phonemes from eSpeak NG."""
