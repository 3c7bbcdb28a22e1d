"""A family is the host side of one built-in kernel in kernels/: its variants and its launches."""
