"""Sampled Python stacks: read py-spy's output, reduce a rank, and name the costly line."""
