"""The derivative of a Monte Carlo score's expectation."""
