"""This package runs a Plan: workers take its tiles from a shared queue."""
