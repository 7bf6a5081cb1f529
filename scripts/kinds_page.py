"""Print docs/kinds.md from the definitions in `fxnan.kinds`."""

from tabulate import tabulate

from fxnan.kinds import KINDS

HEAD = """# Kinds of fault

`finding.kind` and `event.kind` are one of these names. In a fix, `x` is the op's operand; a report has your own
expression there, and an `eps` that suits its dtype.

<!-- Written by: scripts/python scripts/kinds_page.py > docs/kinds.md -->
"""


def page():
    rows = [
        [
            f"`{kind.name}`",
            kind.title,
            f"`{kind.example}`",
            kind.fix.format(x="x", eps="eps", limit=79, wider="float32"),
        ]
        for kind in KINDS.values()
    ]
    return f"{HEAD}\n{tabulate(rows, ['kind', 'fault', 'example', 'fix'], tablefmt='github')}\n"


if __name__ == "__main__":
    print(page(), end="")
