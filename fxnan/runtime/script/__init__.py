"""`fxnan run`: follow a whole training run with sentinels alone, and explain a fault by running its step again."""
