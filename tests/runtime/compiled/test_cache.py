"""A guarded graph comes from PyTorch's cache with its guards, and names the lines as they are now."""

import runpy
import uuid
from functools import partial

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor.utils import fresh_cache

import fxnan
from fxnan.runtime.compiled import graph, notes
from tests.lines import is_culprit
from tests.runtime.common import Model, batch, event_of

pytestmark = pytest.mark.inductor
SOURCE = """\
def loss(x):
    root = x.sqrt()
    return root.sum()
"""


@pytest.fixture(autouse=True)
def own_entries(monkeypatch):
    """Inductor's kernels may come from an earlier test, and AOTAutograd's entries may not."""
    monkeypatch.setattr(notes, "_own_code", partial(str, uuid.uuid4()))


def compiled(function, backend=fxnan.guarded, **options):
    torch.compiler.reset()
    counters.clear()
    return torch.compile(function, backend=backend, **options)


def hits():
    return counters["aot_autograd"]["autograd_cache_hit"]


def test_a_cached_graph_is_not_analysed_again_and_reports_the_same(monkeypatch):
    seen = []
    for _ in range(2):
        torch.manual_seed(0)
        step = compiled(model := Model(), guard := fxnan.Guard())
        step(*batch()).backward()
        model.zero_grad()
        mean = model.norm.running_mean.clone()
        event = event_of(step, *batch(bad=True))
        assert is_culprit(event) and torch.equal(model.norm.running_mean, mean)
        seen.append((hits(), event.cause, event.reaches, event.module, event.samples, guard.checks()))
        monkeypatch.setattr(graph, "plan_guards", None)
    assert [each[0] for each in seen] == [0, 1] and seen[0][1:] == seen[1][1:]


def test_plain_and_guarded_graphs_are_kept_apart():
    for backend in ("inductor", fxnan.guarded) * 2:
        step = compiled(Model(), backend)
        if backend is fxnan.guarded:
            assert is_culprit(event_of(step, *batch(bad=True)))
        else:
            step(*batch(bad=True)).backward()
    assert hits() == 1


@pytest.mark.parametrize("dynamic", [False, True])
def test_lines_that_have_moved_are_named_where_they_are_now(tmp_path, dynamic):
    for blank, name in ((0, "first.py"), (5, "second.py")):
        (path := tmp_path / name).write_text("\n" * blank + SOURCE)
        event = event_of(compiled(runpy.run_path(str(path))["loss"], dynamic=dynamic), torch.zeros(3).requires_grad_())
        assert (event.file, event.line, event.phase, hits()) == (str(path), 2 + blank, "backward", bool(blank))


def test_the_same_ops_on_other_lines_get_a_plan_of_their_own(tmp_path):
    for name, text in (("two.py", SOURCE), ("one.py", "def loss(x):\n    return x.sqrt().sum()\n")):
        (path := tmp_path / name).write_text(text)
        event = event_of(compiled(runpy.run_path(str(path))["loss"]), torch.zeros(3).requires_grad_())
        assert (event.file, event.line, hits()) == (str(path), 2, 0)


def test_a_graph_without_gradients_is_cached_too():
    for count in range(2):
        with torch.no_grad(), pytest.raises(fxnan.NonFiniteError) as caught:
            compiled(Model())(*batch(bad=True))
        assert is_culprit(caught.value.event) and hits() == count


@pytest.mark.parametrize("note", [None, b"damaged"])
def test_without_a_readable_note_the_graph_is_compiled_again(monkeypatch, note):
    monkeypatch.setattr(notes.Notes, "written", lambda *args: note)
    for _ in range(2):
        assert is_culprit(event_of(compiled(Model()), *batch(bad=True))) and hits() == 0


def test_saved_artifacts_carry_the_guards():
    with fresh_cache():
        compiled(lambda x: x.exp())(torch.ones(2))
        artifacts, _ = torch.compiler.save_cache_artifacts()
    with fresh_cache():
        torch.compiler.load_cache_artifacts(artifacts)
        with pytest.raises(fxnan.NonFiniteError):
            compiled(lambda x: x.exp())(torch.full((2,), 100.0))
        assert hits() == 1
