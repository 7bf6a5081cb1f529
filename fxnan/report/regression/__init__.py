"""A witness as a pytest file that needs nothing of fxnan."""
