"""Differentiating and minimising any function of a key and parameters."""
