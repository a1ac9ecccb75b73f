"""All native code: llama.cpp and Piper, behind small typed classes."""
