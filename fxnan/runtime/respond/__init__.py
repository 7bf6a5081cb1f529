"""Have the ranks agree on a fault, protect the model from it, and tell the user."""
