"""The run of a Plan, whose tiles workers take from a shared queue."""
