"""Mapping any function of a key and parameters over a grid, and comparing the results."""
