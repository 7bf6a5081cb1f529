"""`analyze` finds each kind of fault at its line, in forward and backward, and passes its fix."""

import dataclasses
import math
from collections import OrderedDict

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Categorical, Normal
from torch.utils.checkpoint import checkpoint

import fxnan
from tests.lines import alarms, is_culprit, source_at

INF = math.inf


class Net(nn.Module):
    """Feeds a linear layer's output, a target in [0, 1] and a mask to the loss under test."""

    def __init__(self, loss):
        super().__init__()
        self.linear, self.loss = nn.Linear(5, 6), loss

    def forward(self, x, y, mask):
        return self.loss(self.linear(x), y, mask).sum()


def analyze(loss, **options):
    example = torch.rand(4, 5), 0.1 + 0.8 * torch.rand(4, 6), torch.arange(6).expand(4, 6) > 3
    return fxnan.analyze(Net(loss), example, ranges={"x": (-4, 4), "y": (0, 1)}, **options)


def min_max(h, eps):
    return (h - h.amin(1, keepdim=True)) / (h.amax(1, keepdim=True) - h.amin(1, keepdim=True) + eps)


def ignored(mask):
    return torch.where(mask[:, 0], -100, 2)


# kind, phase, op, the fault, and its fix
FAULTS = [
    ("log-domain", "forward", "log", lambda h, y, m: h.sigmoid().log(), lambda h, y, m: F.logsigmoid(h)),
    ("log-domain", "forward", "log", lambda h, y, m: h.softmax(1).log(), lambda h, y, m: (h.softmax(1) + 1e-9).log()),
    ("log-domain", "forward", "log1p", lambda h, y, m: h * (-y).log1p(), lambda h, y, m: h * (-0.99 * y).log1p()),
    (
        "log-domain",
        "forward",
        "log",
        lambda h, y, m: h * (y.half() + 1e-8).log(),
        lambda h, y, m: h * (y + 1e-8).log(),
    ),
    (
        "log-domain",
        "forward",
        "log",
        lambda h, y, m: h * (1 - y.bfloat16().clamp(max=1 - 1e-6)).log(),
        lambda h, y, m: h * (1 - y.clamp(max=1 - 1e-6)).log(),
    ),
    (
        "zero-denominator",
        "forward",
        "div",
        lambda h, y, m: F.binary_cross_entropy(min_max(h, 0), y),
        lambda h, y, m: F.binary_cross_entropy(min_max(h, 1e-6), y),
    ),
    (
        "zero-denominator",
        "forward",
        "div",
        lambda h, y, m: (h * m).sum(1) / m.sum(1),
        lambda h, y, m: (h * m).sum(1) / m.sum(1).clamp(min=1),
    ),
    (
        "zero-denominator",
        "forward",
        "rsqrt",
        lambda h, y, m: h * (h * h).mean().rsqrt(),
        lambda h, y, m: h * ((h * h).mean() + 1e-6).rsqrt(),
    ),
    ("negative-root", "forward", "pow", lambda h, y, m: h**1.5, lambda h, y, m: h.abs() ** 1.5),
    (
        "negative-root",
        "forward",
        "sqrt",
        lambda h, y, m: ((h * h).mean(1) - h.mean(1) ** 2 + 1e-5).sqrt(),
        lambda h, y, m: (h.var(1) + 1e-5).sqrt(),
    ),
    ("infinite-gradient", "backward", "sqrt", lambda h, y, m: (h * h).sum(1).sqrt(), lambda h, y, m: h.norm(dim=1)),
    ("infinite-gradient", "backward", "pow", lambda h, y, m: h.abs() ** 0.3, lambda h, y, m: h.relu() ** 0.3),
    (
        "infinite-gradient",
        "backward",
        "log",
        lambda h, y, m: torch.where(h > 0, h.log(), 0),
        lambda h, y, m: torch.where(h > 0, h, 1).log(),
    ),
    (
        "infinite-gradient",
        "backward",
        "acos",
        lambda h, y, m: h.tanh().acos(),
        lambda h, y, m: h.tanh().clamp(-1 + 1e-6, 1 - 1e-6).acos(),
    ),
    (
        "inverse-domain",
        "forward",
        "asin",
        lambda h, y, m: F.cosine_similarity(h.detach(), y).asin(),
        lambda h, y, m: F.cosine_similarity(h.detach(), y).clamp(-1, 1).asin(),
    ),
    ("inverse-domain", "forward", "atanh", lambda h, y, m: h * y.atanh(), lambda h, y, m: h * (0.999 * y).atanh()),
    ("exp-overflow", "forward", "exp", lambda h, y, m: h.exp(), lambda h, y, m: (h - h.max()).exp().sum().log()),
    (
        "overflow",
        "forward",
        "mul",
        lambda h, y, m: h * (y.half() * 300 * 300),
        lambda h, y, m: h * (y.half() * 200 * 300),
    ),
    (
        "inf-minus-inf",
        "forward",
        "sub",
        lambda h, y, m: (h.masked_fill(m, -INF) - y.masked_fill(m, -INF)).sigmoid(),
        lambda h, y, m: (h - y).masked_fill(m, -INF).sigmoid(),
    ),
    (
        "zero-times-inf",
        "forward",
        "mul",
        lambda h, y, m: (h + m * -INF).sigmoid(),
        lambda h, y, m: (h + m * -1e9).sigmoid(),
    ),
    (
        "masked-softmax",
        "forward",
        "softmax",
        lambda h, y, m: h.masked_fill(m, -INF).softmax(1) * y,
        lambda h, y, m: h.masked_fill(m & (torch.arange(6) > 0), -INF).softmax(1) * y,
    ),
    (
        "bce-domain",
        "forward",
        "binary_cross_entropy",
        lambda h, y, m: F.binary_cross_entropy(h.sigmoid() + 1e-6, y),
        lambda h, y, m: F.binary_cross_entropy(h.sigmoid().mean(1), y[:, 0]),
    ),
    (
        "bce-swapped",
        "backward",
        "binary_cross_entropy",
        lambda h, y, m: F.binary_cross_entropy(y, h.sigmoid()),
        lambda h, y, m: F.binary_cross_entropy(h.sigmoid(), y),
    ),
    (
        "zero-variance",
        "forward",
        "layer_norm",
        lambda h, y, m: F.layer_norm(h, (6,), eps=0) * y,
        lambda h, y, m: F.layer_norm(h, (6,)) * y,
    ),
    (
        "empty-mean",
        "forward",
        "nll_loss",
        lambda h, y, m: F.cross_entropy(h, ignored(m)),
        lambda h, y, m: F.cross_entropy(h, ignored(m), reduction="sum"),
    ),
    ("empty-mean", "forward", "std", lambda h, y, m: h[:1].std(0), lambda h, y, m: h[:2].std(0)),
    (
        "failed-check",
        "forward",
        "validate_args",
        lambda h, y, m: Normal(h, y, validate_args=True).rsample(),
        lambda h, y, m: Normal(h, y + 1e-3, validate_args=True).rsample(),
    ),
    (
        "non-finite-constant",
        "forward",
        "masked_fill",
        lambda h, y, m: h.masked_fill(m, -INF).amin(),
        lambda h, y, m: h.masked_fill(m, -1e9).amin(),
    ),
]
IDS = [f"{kind} in {op}" for kind, _, op, _, _ in FAULTS]


@pytest.mark.parametrize(("kind", "phase", "op", "broken", "mended"), FAULTS, ids=IDS)
def test_ranges_alone_find_the_fault(kind, phase, op, broken, mended):
    (finding,) = alarms(analyze(broken, confirm=False))
    assert (finding.kind, finding.phase, finding.op, finding.file) == (kind, phase, op, __file__)
    assert finding.line in (broken.__code__.co_firstlineno, min_max.__code__.co_firstlineno + 1)
    assert finding.cause and finding.fix


@pytest.mark.parametrize(("kind", "phase", "op", "broken", "mended"), FAULTS, ids=IDS)
def test_the_fix_passes(kind, phase, op, broken, mended):
    report = analyze(mended)
    assert report.ok, report


@pytest.mark.parametrize(
    "norm",
    [nn.BatchNorm1d(4), nn.InstanceNorm1d(4), nn.LayerNorm(6), nn.GroupNorm(2, 4)],
    ids=lambda norm: type(norm).__name__,
)
def test_a_stack_of_norms_is_a_note_until_a_probe_in_declared_ranges_shows_it(norm):
    class Deep(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers, self.norm = nn.ModuleList(nn.Conv1d(4, 4, 1, bias=False) for _ in range(24)), norm

        def forward(self, x):
            for layer in self.layers:
                x = layer(x)
                x = self.norm(x)  # culprit
            return (x * torch.randn_like(x)).sum()

    def severities(**options):
        findings = fxnan.analyze(Deep(), torch.rand(3, 4, 6), **options).findings
        assert all(is_culprit(finding) and finding.kind == "zero-variance" for finding in findings)
        return [finding.severity for finding in findings]

    assert severities(ranges={"x": (0, 1)}, confirm=False) == ["note"]
    assert severities() == ["note"]
    assert severities(ranges={"x": (0, 1)}) == ["error"]


class Root(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(3))

    def forward(self, x):
        return (self.scale * x).abs().sqrt()  # culprit


def test_one_line_in_many_blocks_is_one_finding():
    report = fxnan.analyze(nn.Sequential(OrderedDict(blocks=nn.Sequential(*(Root() for _ in range(5))))), torch.rand(3))
    (finding,) = report.findings
    assert is_culprit(finding) and sorted(finding.modules) == [f"blocks.{i}" for i in range(5)]
    assert "blocks.{0-4}" in str(report)


def test_a_witness_fails_in_eager_pytorch():
    model = Root()
    (finding,) = fxnan.analyze(model, torch.rand(3) + 1).findings
    assert finding.severity == "error"
    model(*finding.witness.args).sum().backward()
    assert not model.scale.grad.isfinite().all()


def test_confirm_false_runs_no_probe_and_true_runs_more():
    def corner(a, b, c):
        return 1 / (a + (1 - b) + c)

    def severity(confirm):
        example = tuple(torch.full((2,), 0.5) for _ in range(3))
        return fxnan.analyze(corner, example, confirm=confirm).findings[0].severity

    assert [severity(each) for each in (False, None, True)] == ["warning", "warning", "error"]


@pytest.mark.parametrize(
    ("loss", "kind"),
    [
        (lambda h, y, m: (h - 99).log(), "log-domain"),
        (lambda h, y, m: F.binary_cross_entropy((h - 99).sqrt().sigmoid(), y), "negative-root"),
        (lambda h, y, m: F.binary_cross_entropy(h + 9, y), "bce-domain"),
        (lambda h, y, m: Normal(h, -y, validate_args=True).rsample(), "failed-check"),
        (lambda h, y, m: Normal((h - 99).log(), 1.0, validate_args=True).log_prob(y), "log-domain"),
        (lambda h, y, m: torch.linalg.cholesky(-h @ h.T), "singular-matrix"),
        (lambda h, y, m: torch.linalg.svdvals((h - 99).log()), "log-domain"),
        (lambda h, y, m: torch.multinomial(-y, 1) * h, "failed-check"),
        (lambda h, y, m: h * (3 // m[:, :1].sum()), "failed-check"),
        (lambda h, y, m: h.no_such_method() if (h - 99).log().isnan().any() else h, "log-domain"),
    ],
)
def test_an_example_that_fails_gives_an_error_not_an_exception(loss, kind):
    (finding,) = alarms(analyze(loss, confirm=False))
    assert (finding.severity, finding.kind, finding.line) == ("error", kind, loss.__code__.co_firstlineno)


def test_a_nan_weight_is_named():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 1))
    model[1].weight.data[0, 2] = math.nan
    (finding,) = fxnan.analyze(model, torch.rand(2, 3)).findings
    assert (finding.severity, finding.kind) == ("error", "non-finite-input")
    assert "`1.weight`" in finding.cause


@pytest.mark.parametrize("runs_backward", [False, True])
def test_an_inplace_error_names_the_writer_and_the_reader(runs_backward):
    first, second = nn.Linear(3, 3), nn.Linear(3, 1)
    optimizer = torch.optim.Adam(second.parameters())
    second(torch.rand(3)).backward()

    def step(x):
        hidden = first(x)
        loss = second(hidden).sum()  # reader
        optimizer.step()  # culprit
        return loss.backward() if runs_backward else loss

    before = second.weight.clone()
    (finding,) = [each for each in fxnan.analyze(step, torch.rand(2, 3)).findings if each.kind == "inplace-write"]
    assert is_culprit(finding) and "# reader" in source_at(finding.chain[0])
    assert torch.equal(second.weight, before) and not optimizer.state


def test_an_inplace_error_on_an_activation():
    def loss(h, y, m):
        gate = h.sigmoid()  # reader
        gate[:, 0] *= 2  # culprit
        return gate

    (finding,) = alarms(analyze(loss))
    assert is_culprit(finding) and "# reader" in source_at(finding.chain[0])


def test_nested_inputs_and_outputs():
    @dataclasses.dataclass
    class Output:
        logs: dict
        count: int

    def model(batch, *, scale):
        return Output({"pair": [batch["boxes"][0] * scale, batch["boxes"][1].log()]}, 2)  # culprit

    example = {"batch": {"boxes": [torch.ones(2), torch.ones(2)], "name": "a"}, "scale": 2}
    (finding,) = fxnan.analyze(model, example).findings
    assert is_culprit(finding) and finding.reaches == "output `logs.pair.1`"
    assert fxnan.analyze(model, example, ranges={"batch": (1, 2)}).ok
    assert not fxnan.analyze(model, example, ranges={"batch": (1, 2), "batch.boxes.1": (0, 2)}).ok


def test_loss_fn_and_the_range_of_its_target():
    model, x, y = nn.Sequential(nn.Linear(3, 1), nn.Sigmoid()), torch.rand(2, 3), torch.rand(2, 1)
    assert fxnan.analyze(model, x, loss_fn=nn.BCELoss(), target=y).ok
    report = fxnan.analyze(model, x, loss_fn=nn.BCELoss(), target=y, ranges={"target": (0, 2)})  # culprit
    (finding,) = report.findings
    assert is_culprit(finding) and (finding.kind, finding.module) == ("bce-domain", "loss_fn")


def test_masked_logits_may_be_returned():
    mask = torch.tensor([True, False])
    assert fxnan.analyze(lambda x, mask: x.masked_fill(mask, -INF), (torch.rand(2).requires_grad_(), mask)).ok


def test_the_models_mode_and_the_callers_autocast_count():
    class Model(nn.Linear):
        def forward(self, x):
            out = super().forward(x).sigmoid()
            return (out + 1e-8).log() if self.training else out

    model, x = Model(3, 3), torch.rand(2, 3)
    assert fxnan.analyze(model, x).ok
    with torch.autocast("cpu", dtype=torch.float16):
        assert [finding.kind for finding in alarms(fxnan.analyze(model, x))] == ["log-domain"]
        assert fxnan.analyze(model.eval(), x).ok


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_backward_is_analysed_whatever_the_grad_mode(mode):
    model = Root()
    with mode():
        assert [finding.phase for finding in fxnan.analyze(model, torch.rand(3)).findings] == ["backward"]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    root = Root()
    (finding,) = fxnan.analyze(
        lambda x: checkpoint(root, x, use_reentrant=reentrant), torch.rand(3).requires_grad_()
    ).findings
    assert is_culprit(finding) and root.scale.grad is None


def test_a_compiled_model_and_a_meta_model():
    assert is_culprit(fxnan.analyze(torch.compile(Root()), torch.rand(3)).findings[0])
    with torch.device("meta"):
        model, x = Root(), torch.empty(3)
    assert is_culprit(fxnan.analyze(model, x, confirm=False).findings[0])


def test_an_op_without_a_rule_is_unchecked_and_never_safe():
    @torch.library.custom_op("fxnan_tests::mystery", mutates_args=())
    def mystery(x: torch.Tensor) -> torch.Tensor:
        return x + 1

    report = fxnan.analyze(mystery, torch.rand(3))
    assert [(place.op, place.reason) for place in report.unchecked] == [("fxnan_tests::mystery", "no rule")]
    assert not report.ok and "safe" not in str(report).splitlines()[0]


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x.sum().item(),
        lambda x: x.tolist()[0],
        lambda x: x.numpy()[0],
        lambda x: len(x.unique()),
        lambda x: bool(x[0]),
    ],
)
def test_values_that_reach_python_are_unchecked_unless_constant(read):
    (place,) = fxnan.analyze(lambda x: x * read(x), torch.rand(3)).unchecked
    assert (place.reason, place.line) == ("python value", read.__code__.co_firstlineno)
    assert not fxnan.analyze(lambda x: x * read(torch.arange(3.0)), torch.rand(3)).unchecked


def test_an_argument_check_that_ranges_cannot_decide_is_unchecked():
    report = analyze(lambda h, y, m: Categorical(probs=h.tanh().softmax(1), validate_args=True).entropy())
    assert report.ok and [(place.op, place.reason) for place in report.unchecked] == [
        ("validate_args", "argument check")
    ]


def test_a_result_that_python_also_reads_is_analysed():
    def logged(x):
        float(total := x.log().sum())
        return total

    assert [finding.kind for finding in fxnan.analyze(logged, torch.rand(4)).findings] == ["log-domain"]
