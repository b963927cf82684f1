"""Measures how often the verdict is right, on live jobs with faults of their own making."""
