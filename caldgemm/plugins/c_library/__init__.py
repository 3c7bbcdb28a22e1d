"""This package loads kernel libraries that were written for CALDGEMM's C interface."""
