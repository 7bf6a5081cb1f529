"""The size of a selection in the example hides no fault that another size has."""

import pytest
import torch

import fxnan
from tests.lines import alarms


def kinds_of(function, x):
    return [each.kind for each in alarms(fxnan.analyze(function, x, ranges={"x": (0, 100)}, confirm=False))]


@pytest.mark.parametrize(
    "select", [lambda x: x[x > 50], lambda x: x.masked_select(x > 50), lambda x: x[(x > 50).nonzero()]]
)
@pytest.mark.parametrize(("shift", "expected"), [(60, ["log-domain"]), (-1, [])])
def test_code_that_the_example_skips_for_an_empty_selection_is_analysed(select, shift, expected):
    def loss(x):
        picked = select(x)
        return (picked - shift).log().sum() if len(picked) else x.sum()

    assert kinds_of(loss, torch.ones(8)) == expected


@pytest.mark.parametrize(("size", "expected"), [(1000, ["overflow"]), (600, [])])
def test_a_float16_sum_is_bounded_for_the_longest_selection(size, expected):
    x = torch.ones(size).index_fill(0, torch.arange(3), 70.0)
    assert kinds_of(lambda x: x[x > 50].half().sum(), x) == expected


@pytest.mark.parametrize("kept", [0, 1, 4])
def test_an_overlap_that_is_written_by_a_mask_is_proved_for_any_example(kept):
    def loss(x):
        overlap, inside = torch.zeros_like(x[0]), x[1] > 50
        overlap[inside] = torch.minimum(x[0], x[1])[inside]
        return (x[0] - overlap).sqrt()

    assert kinds_of(loss, torch.ones(2, 6).index_fill(1, torch.arange(kept), 70.0)) == []


def report_on(loss, x=None, **options):
    x = torch.tensor([70.0, 80, 90, 60, 75, 1, 2, 3]) if x is None else x
    return fxnan.analyze(loss, x.requires_grad_(), ranges={"x": (1, 100)}, confirm=False, **options)


SAFE_AT_EVERY_SIZE = {
    "a sum": lambda x: x[x > 50].log().sum(),
    "a guarded mean": lambda x: picked.mean() if len(picked := x[x > 50]) else x.sum(),
    "a count with a floor": lambda x: (picked := x[x > 50]).sum() / max(len(picked), 1),
    "positions": lambda x: x[torch.where(x > 50)[0]].sum(),
    "a mask made twice": lambda x: (x[x > 50] * x.sqrt()[x > 50]).sum(),
    "a selection of a selection": lambda x: (picked := x[x > 50])[picked < 85].sum(),
    "all pairs of two": lambda x: (x[x > 50][:, None] - x[x < 20]).relu().sum(),
}
FAILING_AT_ANOTHER_SIZE = {
    "a number from the size": lambda x: (picked := x[x > 50]).sum() / (len(picked) - 3),
    "a tensor from the size": lambda x: x.sum() / (torch.ones_like(x[x > 50]).sum() - 3),
    "a constant from the size": lambda x: x.sum() / (torch.tensor(float(len(x[x > 50]))) - 3),
    "the last position": lambda x: x.sum() / (torch.arange(len(x[x > 50]) + 1)[-1] - 3),
    "a branch for long ones": lambda x: (x - 50).log().sum() if len(x[x > 50]) > 6 else x.sum(),
    "a branch for one": lambda x: (x - 50).log().sum() if len(x[x > 50]) == 1 else x.sum(),
    "two that are both empty": lambda x: x.sum() / (len(x[x > 50]) + len(x[x < 2.5])),
    "a gradient of an empty one": lambda x: (x[x > 50].sum() + 0 * x.sum()).sqrt(),
}


@pytest.mark.parametrize("loss", SAFE_AT_EVERY_SIZE.values(), ids=SAFE_AT_EVERY_SIZE)
def test_a_selection_that_is_safe_at_every_size_is_not_unchecked(loss):
    report = report_on(loss)
    assert (report.findings, report.unchecked) == ([], [])
    assert any("can have any size" in line for line in report.assumptions)


@pytest.mark.parametrize("loss", FAILING_AT_ANOTHER_SIZE.values(), ids=FAILING_AT_ANOTHER_SIZE)
def test_a_selection_that_fails_at_some_size_is_never_called_safe(loss):
    report = report_on(loss)
    assert alarms(report) or report.unchecked


def test_a_line_that_also_selects_by_other_values_stays_unchecked():
    def loss(x):
        return sum(x[each.nonzero()].sum() for each in (x > 50, (x - 50).relu()))

    assert [each.op for each in report_on(loss).unchecked] == ["nonzero"]


def test_trying_sizes_writes_to_no_buffer():
    class Gated(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("seen", torch.zeros(8, dtype=torch.bool))

        def forward(self, x):
            self.seen[:2] = x[:2] > 50
            return x[self.seen].sum()

    report_on(model := Gated())
    assert not model.seen.any()


def test_all_pairs_of_a_large_mask_are_not_made():
    def loss(x):
        picked = x[x > 50]
        return (picked[:, None] - picked).square().sum()

    x = torch.ones(2**20).index_fill(0, torch.tensor([0]), 70.0)  # its pairs would take 4 TB
    assert report_on(loss, x).unchecked


REDUCTIONS = [
    lambda p: p.sum(),
    lambda p: p.sum() / max(len(p), 1),
    lambda p: p.mean() if len(p) else p.sum() + 1,
    lambda p: (p * 0 + 1).sum(),
    lambda p: p.softmax(0).square().sum(),
    lambda p: (p * 0).softmax(0).square().sum(),
    lambda p: (p * 0).logsumexp(0) if len(p) else p.sum(),
    lambda p: (p * 0 + 1).norm(),
    lambda p: (p * 0 + 1).cumsum(0).sum(),
    lambda p: (p * 0 + 2).prod(),
    lambda p: (p[:, None] * 0 + torch.eye(len(p))).sum(),
    lambda p: (p * 0 + torch.linspace(0, 1, len(p))).sum(),
    lambda p: p.sum() * 0 + len(p) ** 0.5,
    lambda p: torch.cat([p * 0 + 1, p.new_ones(2)])[1:].sum(),
    lambda p: (p * 0 + 1) @ (p * 0 + 1),
]
ENDINGS = [lambda r: r, lambda r: 1 / (r + 0.5), lambda r: 1 / (r - 4), lambda r: 1 / (r - 2), lambda r: 1 / (r - 0.25)]
ENDINGS += [lambda r: (r - 6).abs().sqrt(), lambda r: (r - 16).abs().log(), lambda r: (7.5 - r).sqrt()]


@pytest.mark.parametrize("at", range(len(REDUCTIONS)))
def test_what_is_proved_at_every_size_fails_at_none(at, long):
    for ending in ENDINGS if long else ENDINGS[at % 3 + 2 :: 3]:

        def loss(x, ending=ending):
            return ending(REDUCTIONS[at](x[x > 50]))

        def fails(size):
            x = torch.ones(8).index_fill(0, torch.arange(size), 60.0).requires_grad_()
            return not ((result := loss(x)).isfinite() and torch.autograd.grad(result, x)[0].isfinite().all())

        report = report_on(loss)
        assert alarms(report) or report.unchecked or not any(map(fails, range(9)))
