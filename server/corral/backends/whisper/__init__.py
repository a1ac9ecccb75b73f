"""Whisper on ONNX Runtime. Its graphs are built at load, from the weights in a GGUF file."""
