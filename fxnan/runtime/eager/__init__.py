"""`watch`: note each op of an eager step on a tape, and replay the tape when a bad value escapes."""
