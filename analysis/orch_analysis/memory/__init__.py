"""Explains what fills a GPU, from a snapshot of its allocator or from the text of its error."""
