"""`confirm=True` finds an input on which the user's own model fails, or says that it found none."""

import copy
import io
import itertools
import math
import random
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Normal

import fxnan
from fxnan._util import progress
from fxnan.witness import search
from tests.lines import alarms
from tests.test_analysis import Net

RANGES = {"x": (-4, 4), "y": (0, 1)}
PATIENT = {"confirm": True, "budget": 600}
"""The search then ends by its own counts, however slow the machine is."""


def example():
    return torch.rand(4, 5), 0.1 + 0.8 * torch.rand(4, 6), torch.arange(6).expand(4, 6) > 3


def confirmed(model, args, **options):
    (finding,) = alarms(fxnan.analyze(model, args, **PATIENT | options))
    return finding


def fails(model, witness):
    """In plain PyTorch."""
    model = copy.deepcopy(model)
    if witness.state:
        model.load_state_dict(witness.state, strict=False)
    torch.manual_seed(witness.seed or 0)
    try:
        loss = model(*witness.args)
    except (RuntimeError, ValueError):
        return True
    leaves = [*getattr(model, "parameters", list)(), *(arg for arg in witness.args if arg.requires_grad)]
    gradients = torch.autograd.grad(loss, leaves, allow_unused=True) if loss.requires_grad else ()
    return not all(tensor.isfinite().all() for tensor in (loss, *gradients) if tensor is not None)


def without_gradient(h):
    with torch.no_grad():
        return 1 / (h.tanh() - 1)


def in_place(h):
    table = h.clone()
    table[:, 1:] = table[:, 1:].exp()
    return table


# The loss, and whether it needs other weights. None of them fails on the default probes.
HARD = {
    "an exact crossing": (lambda h, y, m: h / (y[:, :1] - 0.3), False),
    "a narrow window": (lambda h, y, m: h * ((y - 0.37).abs() - 1e-4).log(), False),
    "a sum of squares": (lambda h, y, m: (h[0, :2] - 0.25).square().sum().sqrt(), False),
    "one masked column": (lambda h, y, m: h / (m[:, :1].float() - m[:, 1:2].float() - 1), False),
    "a saturated sigmoid": (lambda h, y, m: h.sigmoid().log(), True),
    "an exponential behind a write": (lambda h, y, m: in_place(h), True),
    "a region without gradients": (lambda h, y, m: h * without_gradient(h), True),
    "a check of PyTorch's": (lambda h, y, m: Normal(0.0, h.sigmoid(), validate_args=True).rsample(), True),
    "a cosine that reaches 1": (lambda h, y, m: F.cosine_similarity(h[0], torch.arange(6.0), 0).acos(), None),
}


@pytest.mark.parametrize("name", HARD)
def test_a_warning_becomes_an_error_with_an_input_that_fails(name):
    loss, needs_weights = HARD[name]
    model, args = Net(loss), example()
    assert {each.severity for each in alarms(fxnan.analyze(model, args, ranges=RANGES))} == {"warning"}
    finding = alarms(fxnan.analyze(model, args, ranges=RANGES, **PATIENT))[0]
    witness = finding.witness
    assert (finding.severity, finding.search) == ("error", "")
    assert fails(model, witness)
    assert witness.args[0].abs().max() <= 4
    assert 0 <= witness.args[1].min() <= witness.args[1].max() <= 1
    assert all(value.abs().max() <= 10 for value in witness.state.values())
    assert needs_weights in (bool(witness.state), None)
    assert ("once the weights change" if witness.state else "with the weights as they are") in witness.description


def spread(features):
    return (1 / (features.amax(1) - features.amin(1))).sum()


def distance(left, right):
    return (1 / (left - right + 5 * (left.abs() < 1e-3) + 9 * (left.abs() == 1)).abs().sum(1)).sum()


def test_the_witness_is_cut_down_and_described():
    features = torch.rand(3, 4)
    witness = confirmed(spread, features).witness
    assert witness.description.startswith("row 0 of `features` is constant")
    assert torch.equal(witness.args[0][1:], features[1:])
    pair = torch.rand(3, 4) - 0.5, torch.rand(3, 4) - 0.5
    assert confirmed(distance, pair).witness.description.startswith("row 0 of `left` equals row 0 of `right`")


def test_duplicate_rows_are_tried():
    def loss(tokens):
        varied = tokens[0].float().std() > 0
        return 1 / torch.where(varied, (tokens[0] != tokens[1]).sum(), 1)

    tokens = torch.randperm(1000)[:16].view(2, 8)
    assert confirmed(loss, tokens).witness.description.startswith("`tokens` has all its rows equal")


def test_the_weights_stay_if_the_user_says_so_or_has_frozen_them():
    model = Net(lambda h, y, m: (h - h + h.sigmoid()).log())
    assert confirmed(model, example(), ranges=RANGES).witness.state
    assert not alarms(fxnan.analyze(model, example(), ranges=RANGES, weights="current", **PATIENT))
    model = Net(lambda h, y, m: h.sigmoid().log())
    model.linear.bias.requires_grad_(False)
    assert set(confirmed(model, example(), ranges=RANGES).witness.state) == {"linear.weight"}


def test_a_witness_obeys_the_guarantees():
    def loss(score, keep):
        return (score / keep[:, 1:].sum(1, keepdim=True)).sum() + (score / keep.sum(0).sum()).sum()

    args = torch.rand(3, 4), torch.ones(3, 4, dtype=torch.bool)
    keep = confirmed(loss, args, ranges={"keep": fxnan.Mask(first=True)}).witness.args[1]
    assert keep[:, 0].all()
    assert not keep[:, 1:].any(1).all()


def false_alarm(x):
    return (x * x - 2 * x + 2).log().sum()  # (x - 1)^2 + 1


def test_a_failed_search_proves_nothing_and_says_so():
    report = fxnan.analyze(false_alarm, torch.rand(3), ranges={"x": (-3, 3)}, **PATIENT)
    (finding,) = report.findings
    assert (finding.severity, finding.witness) == ("warning", None)
    assert "not seen: the search tried all that it knows and found no failing input, which proves nothing" in str(
        report
    )


def test_a_failure_that_the_users_own_code_handles_is_no_witness():
    def loss(x):
        logs = (x - 0.5).abs().log()
        return logs.sum() if math.isfinite(min(logs.tolist())) else x.sum()

    finding = confirmed(loss, torch.rand(3))
    assert (finding.severity, finding.witness) == ("warning", None)


def test_the_search_ends_with_its_budget(monkeypatch):
    calls = []

    def loss(x):
        calls.append(1)
        return false_alarm(x)

    monkeypatch.setattr(search.time, "monotonic", itertools.count().__next__)
    report = fxnan.analyze(loss, torch.rand(3), ranges={"x": (-3, 3)}, confirm=True, budget=10)
    assert "found no failing input in its 10 s, which proves nothing; raise budget=" in report.findings[0].search
    assert len(calls) < 30


def test_the_same_seed_gives_the_same_witness_whatever_the_callers_random_state():
    model, args = Net(lambda h, y, m: F.dropout(h, 0.2).sigmoid().log()), example()
    witnesses = []
    for ambient in (1, 2):
        torch.manual_seed(ambient)
        witnesses.append(confirmed(model, args, ranges=RANGES, seed=7).witness)
    first, second = witnesses
    assert (first.description, first.seed) == (second.description, 7)
    torch.testing.assert_close((first.args, first.state), (second.args, second.state), rtol=0, atol=0)
    assert fails(model, first)


def test_a_witness_that_needs_luck_names_its_seed():
    def loss(x):
        return (x.abs() + (torch.rand(()) < 0.9)).log().sum()

    torch.manual_seed(1)
    witness = confirmed(loss, torch.rand(3) + 1, seed=lucky_seed()).witness
    assert f"after torch.manual_seed({witness.seed})" in witness.description
    assert fails(loss, witness)


def lucky_seed():
    return next(n for n in range(99) if torch.rand((), generator=torch.Generator().manual_seed(n)) >= 0.9)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.calls = nn.Linear(5, 3), nn.BatchNorm1d(3), []

    def forward(self, x):
        self.calls.append(random.random())
        return F.dropout(self.norm(self.linear(x)) * 5).sigmoid().log().sum()


def snapshot(model):
    tensors = [*model.state_dict().values(), *(weight.grad for weight in model.parameters()), torch.get_rng_state()]
    places = [(weight.data_ptr(), weight._version) for weight in model.parameters()]
    return [t.tolist() for t in tensors], places, list(model.calls), random.getstate(), Stateful.forward.__code__


@pytest.mark.parametrize("interrupts", [False, True])
def test_the_model_is_left_as_it_was(interrupts):
    model, x = Stateful(), torch.rand(4, 5)
    model(x).backward()
    weights = [weight.clone() for weight in model.parameters()]

    def interrupt(module, args):
        if interrupts and not all(map(torch.equal, weights, module.parameters())):
            raise KeyboardInterrupt

    model.register_forward_pre_hook(interrupt)
    before = snapshot(model)
    if interrupts:
        with pytest.raises(KeyboardInterrupt):
            confirmed(model, x)
    else:
        finding = confirmed(model, x)
        assert finding.witness.state
        assert finding.edit
    assert snapshot(model) == before


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, torch.autograd.detect_anomaly, fxnan.watch])
@pytest.mark.filterwarnings("ignore:Anomaly Detection")
def test_the_callers_mode_does_not_matter(context):
    model, args = Net(lambda h, y, m: h * ((y - 0.37).abs() - 1e-4).log()), example()
    with context():
        finding = confirmed(model, args, ranges=RANGES)
    assert finding.witness is not None
    assert finding.edit


def test_a_float16_close_call_is_pushed_over_the_limit():
    model = nn.Linear(4, 1, bias=False).half()
    nn.init.constant_(model.weight, 5)
    x = torch.full((2, 4), 500.0).half()
    options = {"loss_fn": lambda out: out.float().mean(), "ranges": {"input": (0, 2000)}}
    assert [each.severity for each in alarms(fxnan.analyze(model, x, **options))] == ["warning"]
    assert confirmed(model, x, **options).severity == "error"


def test_progress_shows_on_a_terminal_only(monkeypatch, capsys):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(progress, "_PATIENCE", 0.001)
    confirmed(spread, torch.rand(3, 4))
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr(sys, "stderr", Terminal())
    confirmed(spread, torch.rand(3, 4))
    assert "fxnan: searching for failing inputs" in sys.stderr.getvalue()


def test_a_meta_model_is_not_searched():
    with torch.device("meta"):
        report = fxnan.analyze(spread, torch.rand(3, 4), confirm=True)
    assert "meta device" in report.findings[0].search
    assert report.diff() == ""


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"confirm": True, "budget": 0}, "positive number of seconds"),
        ({"confirm": True, "budget": "10"}, "positive number of seconds"),
        ({"confirm": True, "budget": math.nan}, "positive number of seconds"),
        ({"budget": 3}, "needs confirm=True"),
        ({"seed": -1}, "seed must be an integer"),
        ({"seed": None}, "seed must be an integer"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(fxnan.InputError, match=message):
        fxnan.analyze(spread, torch.rand(3, 4), **options)


@pytest.mark.gpu
def test_the_search_runs_on_a_gpu():
    model = Net(lambda h, y, m: h.sigmoid().log()).cuda()
    finding = confirmed(model, tuple(each.cuda() for each in example()), ranges=RANGES)
    assert fails(model, finding.witness)
