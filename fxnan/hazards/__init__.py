"""Which ops can make Inf or NaN, whether it escapes, and why; and which op did, in a run that failed."""
