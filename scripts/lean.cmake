# llama-cpp-python forces llama.cpp's "common" library on, though nothing loads it and it takes
# minutes to compile. This file is read inside llama.cpp's project, where it hides that setting.
set(LLAMA_BUILD_COMMON OFF)
