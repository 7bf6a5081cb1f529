"""Find the state that a run owns, check it, copy it and put it back."""
