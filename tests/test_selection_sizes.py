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
