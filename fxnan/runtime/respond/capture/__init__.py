"""The evidence of a fault: what it takes to show it again, and how that is kept on disk."""
