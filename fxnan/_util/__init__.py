"""Files, versioned documents and progress bars."""
