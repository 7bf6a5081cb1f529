"""Check training as it runs. The modules here are the core; `compiled` and `eager` supply it with evidence."""
