"""`caldgemm run`: a program's own DGEMM calls, on the engine.

Before the program starts, `launch` compiles the C library in shim/ and preloads it. Inside the
program, the shim runs `bootstrap` at the first large call, which gives products to `offload`.
"""
