"""llama.cpp as small typed classes that own their handles. The only code that uses ctypes."""
