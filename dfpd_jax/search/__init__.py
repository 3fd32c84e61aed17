"""Sweeping and tuning any function of a key and parameters."""
