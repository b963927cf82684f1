"""Hangs: which ranks the others wait for, from flight-recorder dumps and stacks."""
