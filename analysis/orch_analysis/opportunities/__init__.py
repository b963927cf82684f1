"""Finds work that keeps a GPU busy and could be done with less, and what would be left of it."""
