"""Records, input checks and array kernels that know nothing about decisions."""
