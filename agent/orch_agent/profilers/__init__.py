"""Profilers that run inside a rank."""
