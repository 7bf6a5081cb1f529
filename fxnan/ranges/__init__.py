"""Range analysis: the abstract value, the interpreter, relations between values, and a rule for each op."""

from fxnan.ranges import rules  # noqa: F401  (it fills the table of rules)
