"""Arithmetic on matrices that are on a device: the launcher, and the in-order driver."""
