"""These modules deal with the process and its machine: threads, cores, memory and files."""
