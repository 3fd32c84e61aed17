"""Exact planning over what a learner may come to know."""
