"""Real architectures, analysed, and trained through Inductor."""

import copy

import pytest
import torch
import transformers
from torch import nn

import fxnan
from benchmarks.models import ResNet18, gpt2_job, resnet18_job
from tests.lines import alarms, source_at

JOBS = {
    "resnet18": (lambda: resnet18_job(batch=4, size=64), "net.blocks.5.conv1"),
    "gpt2": (lambda: gpt2_job(batch=2, length=16, layers=3, width=32, vocabulary=64), "net.transformer.h.1.mlp.c_fc"),
}


class Planted(nn.Module):
    """Three ops behind a layer. Each is safe until its floor is set to 0, so one compilation serves them all."""

    OPS = ("log", "sqrt", "div")

    def __init__(self, layer):
        super().__init__()
        self.layer = layer
        self.register_buffer("floors", torch.ones(3))

    def unguard(self, op):
        self.floors.copy_(torch.tensor([each != op for each in self.OPS]))

    def forward(self, x):
        x = self.layer(x)
        size = x.abs() * (x > 0)
        logged = torch.log(size + self.floors[0])  # culprit: log
        rooted = (size + self.floors[1]).sqrt()  # culprit: sqrt
        divided = x / (size + self.floors[2])  # culprit: div
        return logged + rooted + divided


def planted(job):
    build, path = JOBS[job]
    model, batch = build()
    model.set_submodule(path, Planted(model.get_submodule(path)))
    return model, batch, path


def test_resnet18_with_cross_entropy_is_quiet():
    report = fxnan.analyze(ResNet18(), torch.randn(2, 3, 64, 64), loss_fn=nn.CrossEntropyLoss(), target=torch.arange(2))
    assert report.ok and not report.unchecked, report


def test_torchvision_resnet18_is_quiet():
    net = pytest.importorskip("torchvision").models.resnet18()
    report = fxnan.analyze(net, torch.randn(2, 3, 64, 64), loss_fn=nn.CrossEntropyLoss(), target=torch.arange(2))
    assert report.ok and not report.unchecked, report


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("training", [True, False])
def test_gpt2_is_quiet(attention, training):
    model, (tokens,) = JOBS["gpt2"][0]()
    model.net.set_attn_implementation(attention)
    mask = torch.ones_like(tokens).index_fill(1, torch.tensor([14, 15]), 0)
    report = fxnan.analyze(model.net.train(training), {"input_ids": tokens, "attention_mask": mask, "labels": tokens})
    assert report.ok, report


def test_mask_rcnn_in_training_needs_only_boxes_with_a_size():
    detection = pytest.importorskip("torchvision").models.detection
    backbone = nn.Sequential(nn.Conv2d(3, 8, 8, 8), nn.ReLU())
    backbone.out_channels = 8
    anchors = detection.anchor_utils.AnchorGenerator(((16, 32),), ((1.0,),))
    model = detection.MaskRCNN(backbone, 3, 64, 64, rpn_anchor_generator=anchors, box_batch_size_per_image=4)
    target = {
        "boxes": torch.tensor([[4.0, 4, 30, 40]]),
        "labels": torch.tensor([1]),
        "masks": torch.ones(1, 48, 48).byte(),
    }

    def analyze(boxes):
        return fxnan.analyze(
            model, ([torch.rand(3, 48, 48)], [target]), ranges={"targets.*.boxes": boxes}, confirm=False
        )

    assert {finding.frame.function for finding in alarms(analyze((0, 48)))} == {"encode_boxes"}
    report = analyze(fxnan.Boxes(0, 48))
    assert report.ok and "remove_small_boxes" in {place.frame.function for place in report.unchecked}, report


@pytest.mark.parametrize("name", ["Llama", "Mixtral"])
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_decoder_with_declared_data_is_quiet(name, device):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = getattr(transformers, f"{name}Config")(vocab_size=50, num_hidden_layers=2, **sizes)
    with torch.device(device):
        model = getattr(transformers, f"{name}ForCausalLM")(config).bfloat16()
    tokens = torch.randint(50, (2, 8))
    example = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": tokens}
    ranges = {"input_ids": fxnan.TokenIds(50), "attention_mask": fxnan.Mask(), "labels": fxnan.Labels(50, at_least=2)}
    report = fxnan.analyze(model, example, ranges=ranges)
    assert report.ok and "once its masks have padding" in str(report), report


def test_a_fault_in_a_library_shows_its_line_and_the_users_call():
    model, (tokens,) = JOBS["gpt2"][0]()
    report = fxnan.analyze(model.net, {"input_ids": tokens, "labels": torch.full_like(tokens, -100)})
    (finding,) = alarms(report)
    assert (finding.severity, finding.kind) == ("error", "empty-mean")
    assert finding.file.endswith("loss_utils.py")
    assert "transformers/loss/loss_utils.py" in str(report)
    assert "report = fxnan.analyze(model.net" in str(report).partition("called from")[2]


@pytest.mark.parametrize("op", Planted.OPS)
@pytest.mark.parametrize("job", JOBS)
def test_the_report_names_a_planted_fault(job, op):
    model, batch, path = planted(job)
    model.get_submodule(path).unguard(op)
    (finding,) = alarms(fxnan.analyze(model, batch, confirm=False))
    assert f"# culprit: {op}" in source_at(finding) and (finding.op, finding.module) == (op, path)


@pytest.mark.inductor
@pytest.mark.slow
@pytest.mark.parametrize("job", JOBS)
def test_the_guard_names_a_planted_fault(job):
    model, batch, path = planted(job)
    step = torch.compile(model, backend=fxnan.guarded)
    step(*batch).backward()
    for op in Planted.OPS:
        model.get_submodule(path).unguard(op)
        with pytest.raises(fxnan.NonFiniteError) as caught:
            step(*batch).backward()
        event = caught.value.event
        assert f"# culprit: {op}" in source_at(event) and (event.op, event.module) == (op, path)
        assert event.replayed and event.operands


@pytest.mark.inductor
@pytest.mark.parametrize("job", JOBS)
def test_twenty_guarded_steps_give_the_losses_of_plain_inductor(job):
    original, batch = JOBS[job][0]()

    def train(backend):
        model = copy.deepcopy(original)
        step, optimizer = torch.compile(model, backend=backend), torch.optim.SGD(model.parameters(), lr=0.01)
        losses = []
        for number in range(20):
            torch.manual_seed(number)
            optimizer.zero_grad()
            losses.append(step(*batch))
            losses[-1].backward()
            optimizer.step()
        return torch.stack(losses).detach()

    plain, guarded = train("inductor"), train(fxnan.guarded)
    assert plain[-1] < plain[0]
    torch.testing.assert_close(guarded, plain, rtol=1e-4, atol=1e-5)
