"""The `torch.compile` backend: which ops to guard, the flags, the step monitor, and the trace back."""
