"""The `fxnan` command."""
