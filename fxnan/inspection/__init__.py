"""Find the last healthy checkpoint of a run that has died without fxnan."""
