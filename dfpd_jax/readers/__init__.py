"""Users' own problems: Gymnasium environments, MATLAB and NumPy files, and logs."""

# The length of a run where the source gives none.
DEFAULT_STEPS = 200
