"""The host side of each built-in kernel in kernels/: its variants and its launches."""
