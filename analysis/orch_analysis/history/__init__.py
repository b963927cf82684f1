"""Finds the losses that a run's always-on record shows."""
