"""Finds the cells in which some ranks or steps of a traced window lose time."""
