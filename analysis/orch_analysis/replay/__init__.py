"""Prices a fix by running the recorded steps again with it."""
