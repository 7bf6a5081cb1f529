"""Print docs/kinds.md from the definitions in `fxnan.kinds`."""

from tabulate import tabulate

from fxnan.kinds import KINDS

HEAD = """# Kinds of fault

`finding.kind` and `event.kind` are one of these names. A report words the fix with your own expression and a
constant that suits its dtype. `scripts/python scripts/kinds_page.py > docs/kinds.md` writes this page.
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
