"""The fixed point of the backup, and its derivative."""
