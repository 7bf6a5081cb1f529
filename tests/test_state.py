"""State that outlives a step is never taken for a constant, and the analysis leaves all of it as it was."""

import collections
import copy
import random
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch._higher_order_ops.scan import scan

import fxnan
from tests.lines import alarms

pytestmark = pytest.mark.filterwarnings("ignore")
X = torch.linspace(0.2, 0.8, 12).view(4, 3)


def proof(model):
    return fxnan.analyze(model, (X.clone(),), ranges={"x": (0, 1)}, confirm=False)


@pytest.mark.parametrize(
    "round_trip",
    [
        lambda s: torch.tensor([s, s]),
        lambda s: torch.as_tensor(data=[[s], [1.0]]),
        lambda s: torch.asarray((s, s)),
        lambda s: s.new_tensor([s]),
        lambda s: torch.Tensor([s, s]),
        lambda s: torch.FloatTensor([s]),
        lambda s: torch.tensor(s),
        lambda s: torch.tensor(float(s)),
        lambda s: torch.from_numpy(np.array([s, s])),
        lambda s: torch.from_dlpack(s),
        copy.deepcopy,
    ],
)
def test_a_value_that_leaves_the_graph_and_comes_back_is_no_constant(round_trip):
    report = proof(lambda x: round_trip(x.sum()).log())
    assert alarms(report) or report.unchecked


def test_a_tensor_of_written_numbers_is_one_even_if_it_is_changed_in_place():
    report = proof(lambda x: x / torch.tensor([1.0, 2.0, 3.0]).mul_(0.5))
    assert not (report.findings or report.unchecked)


class Scaled(nn.Module):
    def __init__(self, holder, update):
        super().__init__()
        self.register_buffer("buffer", torch.ones(3))
        self.frozen = nn.Parameter(torch.ones(3), requires_grad=False)
        self.plain, self.table, self.record = torch.ones(3), {"a": [torch.ones(3)]}, SimpleNamespace(a=torch.ones(3))
        self.code = f"{update.format(holder, f'0.5 * {holder} + 0.5 * x.mean(0)')}; r = x / {holder}"

    def forward(self, x):
        exec(self.code, names := {"self": self, "x": x})
        return names["r"]


HOLDERS = ["self.buffer", "self.frozen", "self.plain", "self.table['a'][0]", "self.record.a"]
UPDATES = ["{} = {}", "{}.data = {}", "{}.copy_({})", "{}.data.copy_({})"]


@pytest.mark.parametrize(
    ("holder", "update"), [(h, u) for h in HOLDERS for u in UPDATES if (h, u) != ("self.frozen", "{} = {}")]
)
def test_a_running_average_can_decay_to_zero(holder, update):
    model = Scaled(holder, update)
    assert [each.kind for each in alarms(proof(model))] == ["zero-denominator"]
    assert eval(holder, {"self": model}).tolist() == [1, 1, 1]


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_tensor_that_is_only_read_keeps_its_values(holder):
    assert not proof(Scaled(holder, "pass")).findings


OUTSIDE = """
import torch
average, table = torch.ones(3), {"a": torch.ones(3)}

class Shared(torch.nn.Module):
    average = torch.ones(3)
    def forward(self, x):
        Shared.average = 0.5 * Shared.average + 0.5 * x.mean(0)
        return x / self.average

class Plain:
    def __init__(self):
        self.average = torch.ones(3)
    def __call__(self, x):
        self.average = 0.5 * self.average + 0.5 * x.mean(0)
        return x / self.average

def in_a_global(x):
    global average
    average = 0.5 * average + 0.5 * x.mean(0)
    return x / average

def in_a_table(x):
    table["a"] = 0.5 * table["a"] + 0.5 * x.mean(0)
    return x / table["a"]

class Calling(torch.nn.Module):
    def forward(self, x):
        return in_a_global(x)

def enclosing(average):
    def scaled(x):
        nonlocal average
        average = 0.5 * average + 0.5 * x.mean(0)
        return x / average
    return scaled
"""


@pytest.mark.parametrize(
    "model", ["Shared()", "Plain()", "Plain().__call__", "in_a_global", "in_a_table", "Calling()", "enclosing(average)"]
)
def test_a_running_average_outside_any_module_is_followed_and_put_back(model):
    used, fresh = ({"__name__": "outside"} for _ in range(2))
    for names in (used, fresh):
        exec(OUTSIDE + f"model = {model}", names)
    assert [each.kind for each in alarms(proof(used["model"]))] == ["zero-denominator"]
    assert torch.equal(used["model"](X), fresh["model"](X))


@pytest.mark.parametrize(("eps", "kinds"), [(0.0, ["zero-denominator"]), (1e-6, [])])
def test_a_hook_after_accumulation_is_part_of_the_step(eps, kinds):
    model = nn.Linear(3, 1)
    model.weight.register_post_accumulate_grad_hook(lambda w: setattr(w, "grad", w.grad / (w.grad.norm() + eps)))
    assert [each.kind for each in alarms(proof(lambda x: model(x).sum()))] == kinds
    assert model.weight.grad is None


@pytest.mark.parametrize("threshold", [1, 11])
@pytest.mark.parametrize(("low", "kinds"), [(torch.log, ["log-domain"]), (torch.sin, [])])
def test_both_branches_of_cond_are_analysed(threshold, low, kinds):
    report = proof(lambda x: torch.cond(x.sum() > threshold, lambda x: x / x.sum(), lambda x: low(x), (x,)))
    assert [each.kind for each in alarms(report)] == kinds


def test_the_bodies_of_while_loop_and_scan_are_analysed():
    def looped(x):
        return torch.while_loop(lambda i, y: i < 2, lambda i, y: (i + 1, y.sqrt().log1p() / y), (torch.tensor(0), x))[1]

    def scanned(x):
        return scan(lambda total, row: (total + row, row / (total + row)), torch.zeros(3), x)[1]

    assert [each.kind for each in alarms(proof(looped))] == ["zero-denominator"]
    assert [each.kind for each in alarms(proof(scanned))] == ["zero-denominator"]
    assert not proof(scanned).unchecked


@dataclass
class Meter:
    count: int = 0
    seen: list = field(default_factory=list)


class Keeper(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self.recent, self.nested, self.shapes = collections.deque([1], maxlen=2), {"a": ([],)}, set()
        self.counts, self.groups, self.meter = collections.Counter(a=2), collections.defaultdict(list), Meter()
        self.generators = [np.random.default_rng(0), np.random.RandomState(0), random.Random(0)]
        self.histogram = np.zeros(2)

    def forward(self, x):
        for each in (self.recent, self.nested["a"][0], self.groups["x"], self.meter.seen):
            each.append(x.shape)
        self.shapes.add(x.shape)
        self.counts["a"] += 1
        self.meter.count += 1
        self.histogram[0] += sum(each.random() for each in self.generators)
        return super().forward(x)

    def state(self):
        draws = [each.random() for each in self.generators]
        return self.recent, self.nested, self.shapes, self.counts, self.groups, self.meter, [*self.histogram], draws


def test_the_analysis_leaves_containers_counters_and_generators_as_they_were():
    model = Keeper()
    fxnan.analyze(model, (X,))
    assert model.state() == Keeper().state()


@pytest.mark.parametrize(("ranges", "kinds"), [({}, []), ({"labels": (-100, 2)}, ["empty-mean"])])
def test_a_report_says_that_no_label_is_ignored_and_how_to_lift_that(ranges, kinds):
    report = fxnan.analyze(
        lambda x, labels: nn.functional.cross_entropy(x, labels), (X, torch.tensor([0, 1, 2, 1])), ranges=ranges
    )
    assert [each.kind for each in alarms(report)] == kinds
    assert any("`labels` never holds -100" in line for line in report.assumptions) == (not ranges)
