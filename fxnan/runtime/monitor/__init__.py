"""Follow a run through one set of hooks, behind `fxnan.run`, `fxnan.watch`, the callbacks and the guard."""
