"""Print docs/ops.md from the table of rules."""

import sys
from collections import defaultdict

from fxnan.ranges.registry import COMPLEX, RULES

HEAD = """# Ops

An op has a rule of its own, or is analysed as PyTorch's decomposition of it, or is listed in the report as
unchecked. In-place and `_foreach_` forms share the plain op's rule. The rules cover float64, float32, bfloat16,
float16, integers and bool; for complex tensors only those in `complex.py` and `matrices.py` and those that move
elements apply. To add one for your own op, see [register_rule](analysis.md#custom-ops).

<!-- Written by: scripts/python scripts/ops_page.py > docs/ops.md -->
"""


def page():
    families = defaultdict(set)
    for name, rule in RULES.items():
        namespace, _, op = name.removesuffix(COMPLEX).partition("::")
        if namespace in ("aten", "torchvision") and rule.family:
            families[rule.family].add(op if namespace == "aten" else name)
    rows = [
        [
            f"`{family.rpartition('.')[2]}.py`",
            sys.modules[family].__doc__.partition(".")[0],
            " ".join(f"`{op}`" for op in sorted(ops)),
        ]
        for family, ops in sorted(families.items())
    ]
    lines = [f"| {' | '.join(row)} |" for row in [["rules", "family", "ops"], ["---"] * 3, *rows]]
    return f"{HEAD}\n" + "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(page(), end="")
