"""CPU kernels, written in Python and compiled by LLVM for the machine at hand.

ggml's own threads run them inside llama.cpp's graph, and no Python runs meanwhile.

These modules describe machine code. They run only when a kernel is compiled:

    ir/               the small language in which the kernels are written
    isa.py            the instruction sets; a new one is a row there
    weight_types.py   the quantised types; a new one is a reader there
    matmul/           matrix products, dense or by experts, written once over both
    attention/        flash attention over the KV cache
    gelu.py           the one elementwise operation that is slow in ggml
    callback.py       hands a graph's nodes to the kernels

The others set that code up for a model, starting from `cpu_kernels.py`.
"""
