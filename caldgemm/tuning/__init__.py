"""Calibration, sweeps and stored profiles."""
