"""llama.cpp as small typed classes that own their handles."""
