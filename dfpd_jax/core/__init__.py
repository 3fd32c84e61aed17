"""Records, checks, varying arrays and random numbers, which know nothing about decisions."""
