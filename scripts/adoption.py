"""Take a new project through adopting `fxnan audit`. The argument is the installed command."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

MODEL = """import torch


class Net(torch.nn.Linear):
    def forward(self, x):
        h = super().forward(x)
        old = h / x.sum()
        return old.sum()


def build():
    return Net(4, 2), 0.5 + torch.rand(3, 4)
"""
CONFIG = """[tool.fxnan]
targets = ["shop.model:build"]
"""


def adopt(command, project):
    def audit(status, *flags):
        done = subprocess.run([command, "audit", *flags], cwd=project, capture_output=True, text=True)
        assert done.returncode == status, (flags, done.returncode, done.stdout, done.stderr)
        return done.stdout

    (model := project / "src/shop/model.py").parent.mkdir(parents=True)
    model.write_text(MODEL)
    (project / "pyproject.toml").write_text(CONFIG)
    assert "src/shop/model.py:7" in audit(1)

    (project / "pyproject.toml").write_text(CONFIG + 'baseline = "fxnan-baseline.json"\n')
    audit(0, "--update-baseline")

    faulty = MODEL.replace("        old =", "        new = h.sigmoid().log()\n        old =")
    model.write_text(faulty.replace("old.sum()", "(old + new).sum()"))
    diff = audit(1, "--diff", "--output", "fxnan.sarif")
    (result,) = json.loads((project / "fxnan.sarif").read_text())["runs"][0]["results"]
    place = result["locations"][0]["physicalLocation"]
    assert (place["artifactLocation"]["uri"], place["region"]["startLine"]) == ("src/shop/model.py", 7), result
    assert result["ruleId"] == "log-domain", result

    subprocess.run(["patch", "-s", "-p0"], input=diff, cwd=project, text=True, check=True)
    assert "audit passed" in audit(0)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        adopt(sys.argv[1], Path(folder))
