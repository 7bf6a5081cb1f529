"""float16: what `analyze` reports, and the headroom table."""

import copy
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fxnan
from tests.lines import alarms, is_culprit
from tests.test_analysis import analyze


@pytest.mark.parametrize(
    ("loss", "words"),
    [
        (lambda h, y, m: h * (y.half().square().mean() + 1e-8).rsqrt(), "1e-08 is 0 in float16"),
        (lambda h, y, m: h / y.half().clamp_min(1e-12), "1e-12 is 0 in float16"),
        (lambda h, y, m: h * (1 - y.bfloat16().clamp(max=0.9999)).log(), "0.9999 is 1 in bfloat16"),
    ],
)
def test_the_cause_names_an_eps_that_rounds_away(loss, words):
    (finding,) = alarms(analyze(loss, confirm=False))
    assert finding.cause.endswith(words)


def test_a_result_near_the_limit_is_a_warning_if_weights_can_grow():
    layer = nn.Linear(4, 1, bias=False)

    def model(x):
        return layer(x).float().sum()  # culprit

    def severities(gain, **options):
        layer.weight.data.fill_(gain)
        with torch.autocast("cpu", dtype=torch.float16):
            report = fxnan.analyze(model, torch.rand(2, 4), ranges={"x": (0, 2000)}, **options)
        assert all(is_culprit(finding) and finding.kind == "overflow" for finding in report.findings)
        return [finding.severity for finding in report.findings]

    assert [severities(gain) for gain in (1, 4, 9)] == [["note"], ["warning"], ["error"]]
    assert severities(4, weights="current") == []


class Square(nn.Module):
    def __init__(self, upcast):
        super().__init__()
        self.upcast = upcast

    def forward(self, x):
        wide = x.float() if self.upcast else x
        return (wide / wide.square().mean().sqrt()).to(x.dtype)  # culprit


def gains(*factors):
    layers = [nn.Linear(1, 1, bias=False) for _ in factors]
    for layer, factor in zip(layers, factors, strict=True):
        layer.weight.data.fill_(factor)
    return nn.Sequential(OrderedDict(blocks=nn.Sequential(*layers)))


@pytest.mark.parametrize("autocast", [True, False])
def test_the_table_names_the_modules_that_overflow(autocast):
    model = gains(128, 256, 4, 2, 1 / 1024)
    table = fxnan.headroom(model, [torch.full((2, 1), 0.25), torch.ones(2, 1)], autocast=autocast)
    peaks = {row.module: row.peak for row in table.modules}
    assert [peaks["blocks.0"], peaks["blocks.1"], peaks["blocks.2"]] == [128, 2**15, 2**17]
    assert not table.ok and {"blocks.2", "blocks.3"} <= set(table.keep_float32) and "blocks.1" not in table.keep_float32
    assert "blocks.{2-" in str(table).partition("keep in float32:")[2] and "tight" in str(table)
    assert fxnan.headroom(model, [torch.full((2, 1), 0.125)], autocast=autocast).ok


@pytest.mark.parametrize("upcast", [True, False])
def test_the_table_agrees_with_a_real_float16_run(upcast):
    model, x = nn.Sequential(gains(300), Square(upcast)), torch.ones(2, 1)
    table = fxnan.headroom(model, [x], autocast=False)
    assert table.ok == upcast == bool(copy.deepcopy(model).half()(x.half()).eq(1).all())
    assert upcast or (table.keep_float32 == ["1"] and is_culprit(table.modules[0]))


def test_a_mask_counts_only_if_it_is_a_fixed_number():
    def attend(x, fill):
        return (x @ x.T).masked_fill(torch.eye(2) > 0, fill(x @ x.T)).softmax(1)

    x = torch.rand(2, 2)
    assert fxnan.headroom(attend, [(x, lambda scores: torch.finfo(scores.dtype).min)]).ok
    assert fxnan.headroom(attend, [(x, lambda scores: -torch.inf)]).ok
    assert not fxnan.headroom(attend, [(x, lambda scores: -1e9)]).ok


@pytest.mark.parametrize("autocast", [True, False])
def test_a_loader_with_targets_and_nothing_is_changed(autocast):
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout())
    loader = DataLoader(TensorDataset(torch.rand(8, 3), torch.rand(8)), batch_size=4, shuffle=True)
    before = copy.deepcopy([model.state_dict(), torch.get_rng_state()])
    assert "2 batches): fits in float16" in str(fxnan.headroom(model, loader, autocast=autocast))
    torch.testing.assert_close([model.state_dict(), torch.get_rng_state()], before, rtol=0, atol=0)


def test_a_module_name_stays_text():
    model = nn.Sequential(OrderedDict([("a\x1b[2J\nb", gains(1e5))]))
    text = str(fxnan.headroom(model, [torch.ones(1, 1)]))
    assert "\x1b" not in text and "a\\x1b[2J\\nb" in text


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: fxnan.headroom(gains(1), torch.ones(1, 1)), "list of batches"),
        (lambda: fxnan.headroom(gains(1), [torch.ones(1, 1), torch.ones(1, 2)]), "cannot run batch 1"),
        (lambda: fxnan.headroom(torch.exp, [torch.ones(1)], autocast=False), "must be an nn.Module"),
        (lambda: fxnan.headroom(gains(1), [torch.ones(1, 1)], autocast="yes"), "True or False"),
        (lambda: fxnan.headroom(gains(1).to("meta"), [torch.ones(1, 1)]), "meta device"),
    ],
)
def test_bad_arguments(call, words):
    with pytest.raises(fxnan.InputError, match=words):
        call()
