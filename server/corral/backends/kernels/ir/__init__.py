"""A small language for SIMD code, which hides LLVM behind Python's operators.

The Python runs once, and what it does to `Value`s is recorded as machine code. So
`for i in range(n)` unrolls and `if` chooses what to emit, whereas `for i in loop(0, n)` and
`with when(condition)` happen at run time.
"""
