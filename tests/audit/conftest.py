import contextlib
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from fxnan.audit import runner, worker
from fxnan.cli import main as cli
from tests.projects import write

MODELS = """
    class Net(nn.Module):
        def __init__(self, step):
            super().__init__()
            self.blocks, self.step = nn.ModuleList([Ratio(), Ratio()]), step

        def forward(self, x):
            return self.step(self, x)

    class Ratio(nn.Module):
        def forward(self, x):
            return x / x.sum()

    def faulty():
        return Net(lambda net, x: net.blocks[0](x) + net.blocks[1](x)), torch.rand(2, 3)

    def sound():
        return nn.Linear(3, 1), torch.rand(2, 3)

    def warns():
        return {"model": lambda x: (x * x - 2 * x + 2).log(), "example_input": torch.rand(3), "ranges": {"x": (0, 4)}}

    def bare():
        return Ratio()

    def broken():
        return {}["no such key"]

    def on_cuda():
        return nn.Linear(3, 1).cuda().to("cuda:0"), torch.rand(2, 3, device="cuda")
"""


class Run(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / ".git").mkdir()
    write(tmp_path / "models.py", MODELS)
    return tmp_path


@pytest.fixture
def fxnan_cli(project, capsys):
    def run(*arguments):
        try:
            status = cli.main(arguments)
        except SystemExit as stop:
            status = stop.code
        return Run(status, *capsys.readouterr())

    return run


class Delivered(BaseException):
    """Stands in for the end of a target's process."""


def answer_here(request):
    def deliver(answer):
        raise Delivered(answer)

    with pytest.raises(Delivered) as delivered:
        worker.answer(request, deliver)
    return delivered.value.args[0]


@pytest.fixture
def audit(fxnan_cli, project, monkeypatch):
    """With the targets in this process, which saves seconds on each."""

    def run_here(request, **_):
        with pytest.MonkeyPatch.context() as patch, contextlib.chdir(request.target.folder):
            for name, value in (("path", sys.path[:]), ("argv", []), ("dont_write_bytecode", True)):
                patch.setattr(sys, name, value)
            before = set(sys.modules)
            answer = answer_here(request)
        for name in set(sys.modules) - before:
            if Path(vars(sys.modules[name]).get("__file__") or "/").is_relative_to(project):
                del sys.modules[name]
        return answer

    monkeypatch.setattr(runner, "run_one", run_here)
    return lambda *arguments: fxnan_cli("audit", *arguments)
