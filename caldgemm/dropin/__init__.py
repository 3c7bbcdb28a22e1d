"""The drop-in BLAS of `caldgemm run`, which sends BLAS and LAPACK calls to the engine.

Before the program starts, `launch` compiles the C library in shim/ and preloads it. Inside the
program, the shim runs `bootstrap` at the first large call, which gives requests to `offload`.

Every Python of the program also runs startup/, which has `stand_ins` wrap the solvers of NumPy and
SciPy. Their calls take the same way through the shim, and end in `python_calls`.
"""
