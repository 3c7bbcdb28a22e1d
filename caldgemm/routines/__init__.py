"""The routines solve and factor in place: LAPACK takes the panels, and the engine the updates."""
