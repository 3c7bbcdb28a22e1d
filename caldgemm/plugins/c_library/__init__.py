"""Kernel libraries that were written for CALDGEMM's C interface."""
