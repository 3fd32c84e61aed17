"""The closed loop, for any family of models: agents, simulation and Monte Carlo scores."""
