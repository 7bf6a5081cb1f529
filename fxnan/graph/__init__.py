"""Record a step as an FX graph, and give each node the user's file, line and module."""
