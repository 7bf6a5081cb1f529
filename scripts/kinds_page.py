"""Print docs/kinds.md from the definitions in `fxnan.kinds`."""

from tabulate import tabulate

from fxnan.kinds.kind import KINDS

HEAD = """# Kinds of fault

`finding.kind` and `event.kind` hold one of these names, except the last two, which are what an [audit](audit.md) calls
places that it could not check. In the examples, `x` is a batch of floats, `keep` is its mask and `labels` are its
classes. The tests run each example and its fix. `fxnan explain KIND` prints one row.

<!-- Written by: scripts/python scripts/kinds_page.py > docs/kinds.md -->
"""


def page():
    rows = [
        [
            f"`{kind.name}`",
            kind.title,
            f"`{kind.example[0]}`",
            kind.general_fix,
            f"`{kind.example[1]}`",
        ]
        for kind in KINDS.values()
    ]
    return f"{HEAD}\n{tabulate(rows, ['kind', 'fault', 'example', 'fix', 'fixed example'], tablefmt='github')}\n"


if __name__ == "__main__":
    print(page(), end="")
