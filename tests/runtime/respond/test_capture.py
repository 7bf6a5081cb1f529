"""`capture_dir`: what is written, what it shows when loaded, and what happens when writing or reading goes wrong."""

import collections
import dataclasses
import errno
import json
import math
import os
import random
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxnan
from tests.lines import is_culprit
from tests.runtime.common import Model, assert_same, batch, caught, eager, event_of, snapshot

Pair = collections.namedtuple("Pair", ["x", "rest"])


def capture_one(folder, model=None, args=None, **options):
    model, args = model or Model(), args or batch(bad=True)
    with caught(capture_dir=folder, **options) as found:
        model(*args).backward()
    return found


def size_of(folder):
    return sum(each.stat().st_size for each in Path(folder).iterdir())


@pytest.mark.parametrize("checker", ["watch", "guard", "guard with a break"])
def test_a_capture_shows_the_fault_again_under_watch_and_analyze(checker, tmp_path):
    model, args = Model(), batch(bad=True)
    before = snapshot(model)
    if checker == "guard with a break":
        model.linear.register_forward_hook(lambda *_: torch._dynamo.graph_break())
    if checker == "watch":
        event = capture_one(tmp_path, model, args).event
    else:
        event = event_of(torch.compile(model, backend=eager(capture_dir=tmp_path)), *args)

    capture, fresh = fxnan.load_capture(event.capture), Model()
    assert capture.event == event == fxnan.load_capture(tmp_path).event and not capture.omitted
    assert_same([capture.args, [capture.state]], [args, before])
    fresh.load_state_dict(capture.state)
    with caught() as again:
        fresh(*capture.args, **capture.kwargs).backward()
    assert (again.event.cause, again.event.line) == (event.cause, event.line)
    finding = fxnan.analyze(fresh, capture.example_input).findings[0]
    assert is_culprit(finding) and finding.severity == "error"


def test_random_numbers_autocast_and_the_target_come_back(tmp_path):
    class Noisy(nn.Linear):
        def forward(self, x, *, rate):
            return F.dropout(super().forward(x), rate) * random.random()

    def loss(model, args, kwargs, target):
        return (target / model(*args, **kwargs).sum(1)).mean()

    model, x, target = Noisy(2, 2), torch.randn(32, 2), torch.rand(32)
    with caught(capture_dir=tmp_path) as found:
        with torch.autocast("cpu", torch.bfloat16):
            first = loss(model, (x,), {"rate": 0.5}, target)
        first.backward()

    capture, state = fxnan.load_capture(tmp_path), torch.get_rng_state()
    assert_same([capture.others, capture.example_input], [(target,), {"x": x, "rate": 0.5}])
    with caught() as again:
        with capture.conditions():
            second = loss(model, capture.args, capture.kwargs, *capture.others)
        second.backward()
    assert again.event.samples == found.event.samples and again.event.operands == found.event.operands
    assert torch.equal(torch.get_rng_state(), state)


def test_the_batch_is_that_of_the_last_backward_and_a_second_call_is_among_the_others(tmp_path):
    model, healthy, bad = Model(), batch(), batch(bad=True)
    with caught(capture_dir=tmp_path):
        model(*batch()).backward(retain_graph=True)
        (model(*healthy) + model(*bad)).backward()
    capture = fxnan.load_capture(tmp_path)
    assert_same([capture.args, capture.others], [healthy, bad])


def test_a_step_without_any_module_keeps_its_tensors(tmp_path):
    x, weight = torch.zeros(2), nn.Parameter(torch.ones(2))
    with caught(capture_dir=tmp_path):
        (weight / x).sum().backward()
    assert_same(fxnan.load_capture(tmp_path).others, (x,))


def test_a_nested_batch_keeps_its_shape_and_names_what_it_leaves_out(tmp_path):
    @dataclasses.dataclass
    class Extra:
        links: torch.Tensor
        hook: object

    class Nested(nn.Linear):
        def forward(self, pair):
            return super().forward(pair.x).sum()

    rest = {"text": 'a "b"\n\udc80', 3: [None, math.inf, (True,)], "extra": Extra(torch.eye(2).to_sparse(), print)}
    capture_one(tmp_path, Nested(2, 1), [Pair(torch.tensor([math.nan, 1.0]), rest)])
    capture = fxnan.load_capture(tmp_path)
    (pair,) = capture.args
    assert pair.x[0].isnan() and pair.rest["text"] == rest["text"] and pair.rest[3] == rest[3]
    assert pair.rest["extra"].links.is_sparse and capture.omitted == ("args.0.rest.extra.hook",)
    json.loads(Path(capture.event.capture, "event.json").read_text(), parse_constant=pytest.fail)


@pytest.mark.parametrize(
    ("rows", "width", "omitted"), [(3, 4, ()), (3, 2**15, ("state",)), (2**13, 4, ("args.0", "args.1"))]
)
def test_what_does_not_fit_is_left_out_and_a_slice_is_stored_without_its_base(rows, width, omitted, tmp_path):
    model, (x, weights) = Model(), batch(2**14, bad=True)
    model.unused = nn.Linear(4, width)
    capture = fxnan.load_capture(
        capture_one(tmp_path, model, (x[:rows], weights[:rows]), max_capture_bytes=2**17).event.capture
    )
    assert capture.omitted == omitted and size_of(capture.event.capture) <= 2**17


def test_a_long_list_counts_towards_the_size(tmp_path):
    model = Model()
    model.register_forward_pre_hook(lambda module, args: args[:2])
    found = capture_one(tmp_path, model, (*batch(bad=True), list(range(10**5))), max_capture_bytes=2**17)
    assert fxnan.load_capture(tmp_path).omitted == ("args",) and size_of(found.event.capture) <= 2**17


def test_the_first_and_the_newest_are_kept_and_nothing_else_is_touched(tmp_path):
    (tmp_path / "fault-notes").mkdir()
    written = [Path(capture_one(tmp_path, max_captures=3).event.capture) for _ in range(6)]
    assert set(tmp_path.iterdir()) == {tmp_path / "fault-notes", written[0], *written[-2:]}


def test_what_a_killed_process_left_is_ignored_and_later_removed(tmp_path):
    old, new = (tmp_path / f".fault-20990101T000000.000000-{name}.part" for name in ("aaaaaa", "bbbbbb"))
    old.mkdir(), new.mkdir()
    os.utime(old, (0, 0))
    assert capture_one(tmp_path).event == fxnan.load_capture(tmp_path).event
    assert new.exists() and not old.exists()


def test_a_healthy_step_writes_nothing(tmp_path):
    with fxnan.watch(capture_dir=tmp_path / "new"):
        Model()(*batch()).backward()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("failing", [(torch, "save"), (os, "fsync"), (Path, "mkdir")], ids=lambda each: each[1])
def test_a_full_disk_hides_nothing_and_leaves_nothing(failing, tmp_path, monkeypatch):
    def full(*args, **kwargs):
        assert not list(tmp_path.glob("fault-*"))
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(*failing, full)
    found = capture_one(tmp_path)
    assert is_culprit(found.event) and found.event.capture is None and "No space left" in str(found.error)
    assert not list(tmp_path.iterdir())


def test_a_file_that_would_run_code_is_refused(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    folder = Path(capture_one(tmp_path).event.capture)
    torch.save({"0": Payload()}, folder / "tensors.pt")
    with pytest.raises(fxnan.InputError, match="more than tensors"):
        fxnan.load_capture(folder)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("event.json", lambda data: data.replace(b'"version": 1', b'"version": 2'), "version 2.*upgrade"),
        ("event.json", lambda data: data[:100], "damaged"),
        ("event.json", lambda data: b"[]", "not the file of an fxnan capture"),
        ("tensors.pt", lambda data: data[:100], "damaged"),
    ],
)
def test_a_capture_that_cannot_be_read_says_why(file, change, message, tmp_path):
    path = Path(capture_one(tmp_path).event.capture, file)
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(fxnan.InputError, match=message):
        fxnan.load_capture(path)


def test_a_path_that_cannot_serve_says_why(tmp_path):
    (tmp_path / "file").touch()
    for path, message in ((tmp_path, "no capture in"), (tmp_path / "missing", "not a directory"), (None, "path must")):
        with pytest.raises(fxnan.InputError, match=message):
            fxnan.load_capture(path)
    with pytest.raises(fxnan.InputError, match="file is not a directory"):
        fxnan.watch(capture_dir=tmp_path / "file" / "faults")


def test_a_stored_capture_of_version_1_opens_whole(tmp_path):
    capture = fxnan.load_capture(shutil.copytree(Path(__file__).with_name("capture_1"), tmp_path / "moved"))
    event = capture.event
    assert (event.kind, event.line, event.samples, event.operands[1].value) == ("zero-denominator", 21, (1,), 0)
    model = Model()
    model.load_state_dict(capture.state)
    with caught() as again:
        with capture.conditions():
            loss = model(*capture.args)
        loss.backward()
    assert again.event.cause == event.cause and not capture.omitted
