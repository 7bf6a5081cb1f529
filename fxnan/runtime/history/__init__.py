"""Keep a few running statistics of a training run, which tell a sudden fault from a slow one."""
