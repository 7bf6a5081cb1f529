"""Follow a real Inf or NaN back to the op where it was born."""
