"""The entry points that work before training: `analyze`, `headroom` and `register_rule`."""
