"""Tell why a fault happened: run its step again with one thing changed, and look at the run's history."""
