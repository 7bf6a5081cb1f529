"""The result of an analysis, and its text."""
