"""Discounted FPD for finite sets of states and actions."""
