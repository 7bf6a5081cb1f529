"""Range analysis: the abstract value, the interpreter, relations between values, and a rule for each op."""
