"""Print docs/kinds.md from the definitions in `fxnan.kinds`."""

from tabulate import tabulate

from fxnan.kinds import AUDIT_KINDS

HEAD = """# Kinds of fault

`finding.kind` and `event.kind` are one of these names. In a fix, `x` is the op's operand; a report has your own
expression there, and an `eps` that suits its dtype. The last two are what an [audit](audit.md) calls unchecked
places. `fxnan explain KIND` prints one row.

<!-- Written by: scripts/python scripts/kinds_page.py > docs/kinds.md -->
"""


def page():
    rows = [
        [
            f"`{kind.name}`",
            kind.title,
            f"`{kind.example}`",
            kind.general_fix,
        ]
        for kind in AUDIT_KINDS.values()
    ]
    return f"{HEAD}\n{tabulate(rows, ['kind', 'fault', 'example', 'fix'], tablefmt='github')}\n"


if __name__ == "__main__":
    print(page(), end="")
