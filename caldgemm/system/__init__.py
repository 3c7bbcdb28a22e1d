"""The process and its machine: threads, cores, memory and files."""
