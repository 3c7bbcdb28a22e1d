"""The drop-in BLAS of `caldgemm run`, which sends BLAS and LAPACK calls to the engine.

Before the program starts, `launch` compiles the C library in shim/ and preloads it. Inside the
program, the shim runs `bootstrap` at the first large call, which gives requests to `offload`.
"""
