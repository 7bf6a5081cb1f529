"""With `--cases`, each entry point has to give on the device the answers that it gives on the CPU.

A case is a file with the modules `Buggy` and `Fixed`, `example()`, `trigger(model)` and `RANGES`.
"""

import importlib.util
import sys

import pytest
import torch

import fxnan
from tests.devices.entries import ENTRIES, event_under, moved


def pytest_generate_tests(metafunc):
    folder = metafunc.config.getoption("--cases")
    metafunc.parametrize("path", sorted(folder.resolve().rglob("*.py")) if folder else [], ids=lambda path: path.stem)


class Case:
    def __init__(self, path):
        spec = importlib.util.spec_from_file_location(f"case_{path.stem}", path)
        self.code = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(self.code)

    def build(self, name, *, triggered):
        torch.manual_seed(0)
        model = getattr(self.code, name)()
        torch.manual_seed(1 + triggered)
        with torch.no_grad():
            return model, self.code.trigger(model) if triggered else self.code.example()


@pytest.fixture
def case(path, each_device):
    case = Case(path)
    try:
        model, batch = case.build("Fixed", triggered=False)
        model.to(each_device)(*moved(batch, each_device)).backward()
        model, batch = case.build("Buggy", triggered=False)
        model.to(each_device)(*moved(batch, each_device)).backward()
    except (RuntimeError, TypeError) as error:
        if not getattr(case.code, "ALWAYS", False) or "device" in str(error):
            pytest.skip(f"it cannot move: {error}")
    return case


@pytest.mark.parametrize("name", ["Buggy", "Fixed"])
def test_analyze(case, name, each_device):
    def answer(device):
        model, batch = case.build(name, triggered=False)
        report = fxnan.analyze(model.to(device), moved(batch, device), ranges=getattr(case.code, "RANGES", {}))
        found = {(each.kind, each.severity, each.line, each.phase) for each in report.findings}
        return found, {(each.op, each.line) for each in report.unchecked}

    assert answer(each_device) == answer("cpu")


def gist(event):
    return event and (event.kind, event.file, event.line, event.phase, event.samples)


@pytest.mark.parametrize("entry", ENTRIES)
def test_training(case, entry, each_device):
    def answer(device, name, triggered):
        model, batch = case.build(name, triggered=triggered)
        return gist(event_under(entry, model, [batch], device))

    for run in ("Buggy", True), ("Buggy", False), ("Fixed", True):
        assert answer(each_device, *run) == answer("cpu", *run), run


@pytest.mark.parametrize("entry", ["watch", "guard"])
def test_captures(case, entry, each_device, tmp_path):
    def answer(device, replayed_on):
        model, batch = case.build("Buggy", triggered=True)
        if (event := event_under(entry, model, [batch], device, capture_dir=tmp_path)) is None:
            return None
        capture, (fresh, _) = fxnan.load_capture(event.capture), case.build("Buggy", triggered=False)
        fresh.load_state_dict(capture.state)
        return gist(event_under("watch", fresh, [capture.args], replayed_on))

    assert answer(each_device, "cpu") == answer(each_device, each_device) == answer("cpu", "cpu")
