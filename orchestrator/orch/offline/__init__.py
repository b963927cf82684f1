"""Analyses files from anywhere, with no Ray and no torch."""

from orch.offline.analysis import analyze

__all__ = ["analyze"]
