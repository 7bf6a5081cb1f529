"""What the user says about the data silences exactly the warnings that it rules out."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fxnan
from fxnan import Boxes, InputError, Labels, Mask, TokenIds
from tests.lines import alarms

INF = math.inf
KEEP = torch.tensor([[1, 1, 1, 0], [1, 1, 0, 0]])
CAUSAL = torch.ones(4, 4, dtype=torch.bool).tril()
BOXES = torch.tensor([[1.0, 2, 30, 40], [5, 5, 9, 20], [0, 10, 64, 64]])


def kinds(function, data, guarantee, **options):
    x = torch.randn(2, 4, 4).clamp(-2, 2).requires_grad_()
    ranges = {"x": (-2, 2), "data": guarantee}
    report = fxnan.analyze(lambda x, data: function(x, data).sum(), (x, data), ranges=ranges, **options)
    return [finding.kind for finding in alarms(report)]


USES_OF_A_MASK = [
    lambda x, keep: (x * keep[..., None]).sum(1) / keep.sum(1, keepdim=True),
    lambda x, keep: x.sum(1) / keep[..., None].expand(2, 4, 4).float().sum(1),
    lambda x, keep: x / keep.float().mean(),
    lambda x, keep: x.masked_fill(keep[:, None] == 0, -INF).softmax(2),
    lambda x, keep: (x + torch.where(keep.bool(), 0.0, -INF).view(2, 1, 4)).log_softmax(2).amax(2),
    lambda x, keep: x.masked_fill(~keep.bool()[..., None], -INF).max(1).values,
    lambda x, keep: (x.half() + (1 - keep.half())[:, None] * -1e9).softmax(2),
    lambda x, keep: x[keep.bool()].mean(),
    lambda x, keep: F.cross_entropy(x, torch.where(keep == 1, 2, -100)),
]


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float32], ids=str)
@pytest.mark.parametrize("use", USES_OF_A_MASK)
def test_a_mask_that_keeps_an_element_a_row(use, dtype):
    assert len(kinds(use, KEEP.to(dtype), Mask(at_least=0), confirm=False)) == 1
    assert not kinds(use, KEEP.to(dtype), Mask())


@pytest.mark.parametrize(
    "use",
    [
        lambda x, keep: x / keep.sum(0),
        lambda x, keep: x[..., 0] / keep[:, 1:].sum(1, keepdim=True),
        lambda x, keep: x / (1 - keep).sum(),
        lambda x, keep: x.masked_fill(keep[:, None] == 0, -INF).softmax(1),
        lambda x, keep: x / (keep * keep.flip(1)).sum(),
        lambda x, keep: x[keep.bool()][:, 0][:1].std(),
    ],
)
@pytest.mark.filterwarnings("ignore:std")
def test_the_guarantee_says_nothing_of_other_rows(use):
    assert len(kinds(use, torch.tensor([[1, 0, 1, 1], [1, 1, 0, 1]]), Mask(), confirm=False)) == 1


def test_under_a_causal_mask_only_right_padding_is_safe():
    def attend(x, keep):
        return x.masked_fill(~(CAUSAL & keep.bool()[:, None]), -INF).softmax(2)

    assert kinds(attend, KEEP, Mask()) == ["masked-softmax"]
    assert not kinds(attend, KEEP, Mask(first=True))


def test_a_padding_mask_in_multi_head_attention():
    attention = nn.MultiheadAttention(4, 2, batch_first=True)

    def attend(x, padding):
        return attention(x, x, x, key_padding_mask=padding)[0]

    assert kinds(attend, KEEP == 0, Mask(at_least=0)) == ["masked-softmax"]
    assert kinds(attend, KEEP == 0, Mask(keep=False)) == []


@pytest.mark.parametrize("pad", [0, 1, 9])
def test_token_ids_with_a_padding_id(pad):
    def pool(x, ids):
        return x.sum(1) / (ids != pad).sum(1, keepdim=True)

    ids = torch.where(KEEP == 1, 5, pad)
    assert kinds(pool, ids, TokenIds(10), confirm=False) == ["zero-denominator"]
    assert not kinds(pool, ids, TokenIds(10, pad=pad))


@pytest.mark.parametrize("ignored", [-100, 0, 1, 255])
def test_labels_with_an_ignore_index(ignored):
    def loss(x, labels):
        return F.cross_entropy(x.flatten(0, 1), labels.flatten(), ignore_index=ignored)

    def shifted(x, labels):
        return loss(x, F.pad(labels, (0, 1), value=ignored)[:, 1:])

    labels = torch.where(KEEP == 1, 2, ignored)
    assert kinds(loss, labels, Labels(4, ignore_index=ignored, at_least=0)) == ["empty-mean"]
    assert not kinds(loss, labels, Labels(4, ignore_index=ignored))
    assert kinds(shifted, labels, Labels(4, ignore_index=ignored)) == ["empty-mean"]
    assert not kinds(shifted, labels, Labels(4, ignore_index=ignored, at_least=2))


def area(boxes):
    return (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])


def iou(a, b):
    sides = (torch.min(a[:, None, 2:], b[:, 2:]) - torch.max(a[:, None, :2], b[:, :2])).clamp(min=0)
    shared = sides[..., 0] * sides[..., 1]
    return shared / (area(a)[:, None] + area(b) - shared)


def matched_sizes(x, boxes):
    """Scaled, joined with filtered proposals, and sampled, as in a two-stage detector."""
    scaled = torch.stack([column * 0.3 for column in boxes.unbind(1)], 1)
    proposals = (20 * x.detach()).view(8, 4).clamp(0, 20)
    widths = proposals[..., 2] - proposals[..., 0]
    both = torch.cat([proposals[torch.where(widths >= 0.01)[0]], scaled])
    picked = both[torch.randint(len(both), (5,))]
    return (picked[:, 2].unsqueeze(1) - picked[:, 0].unsqueeze(1)).log()


@pytest.mark.parametrize(
    "use",
    [
        lambda x, boxes: x.sum() * (boxes[:, 2:] - boxes[:, :2]).log(),
        lambda x, boxes: x.sum() / area(boxes),
        lambda x, boxes: x.sum() * torch.sub(*reversed((boxes / 64).chunk(2, 1))).rsqrt(),
        lambda x, boxes: x.sum() * iou(boxes, boxes[[2, 0]]).acos(),
        matched_sizes,
    ],
)
def test_boxes_have_a_size(use):
    assert kinds(use, BOXES, (0, 64), confirm=False)
    assert not kinds(use, BOXES, Boxes(0, 64))


@pytest.mark.parametrize(
    "use",
    [
        lambda x, boxes: x.sum() / (boxes[:, 3] - boxes[:, 0]),
        lambda x, boxes: x.sum() / (boxes[1:, 2] - boxes[:-1, 0]),
        lambda x, boxes: x.sum() / area(boxes.clamp(max=32)),
        lambda x, boxes: x.sum() / area(boxes.round()),
        lambda x, boxes: x.sum() / area(boxes.bfloat16()),
        lambda x, boxes: x.sum() / area(torch.cat([boxes, x.detach()[0]])),
    ],
)
def test_what_can_collapse_a_box_still_warns(use):
    assert kinds(use, BOXES, Boxes(0, 64), confirm=False) == ["zero-denominator"]


def test_a_star_covers_the_same_key_in_each_sample():
    def loss(targets):
        return sum(area(each["boxes"]).log().sum() for each in targets)

    targets = [{"boxes": BOXES, "labels": torch.ones(3)} for _ in range(2)]
    report = fxnan.analyze(loss, (targets,), ranges={"targets.*.boxes": Boxes(0, 64, min_size=2)})
    assert report.ok and "`targets.1.boxes` holds boxes in [0, 64], with x2 - x1 and y2 - y1 at least 2" in str(report)


def test_a_witness_obeys_the_guarantee():
    (finding,) = fxnan.analyze(lambda keep: 1 / (keep.sum(1) - 1), KEEP, ranges={"keep": Mask()}).findings
    assert finding.witness.args[0].tolist() == [[1, 0, 0, 0], [1, 0, 0, 0]]


@pytest.mark.parametrize(
    ("data", "guarantee", "words"),
    [
        (KEEP * 2, Mask(), "values other than 0 and 1"),
        (KEEP, Mask(at_least=3), "fewer than 3 kept"),
        (KEEP, Mask(at_least=5), "rows of 4"),
        (KEEP, Mask(dim=0), "fewer than 1 kept"),
        (KEEP, Mask(dim=2), "has 2 dimensions"),
        (KEEP.flip(1), Mask(first=True), "starts masked"),
        (KEEP, Mask, "pass an instance"),
        (KEEP * 10, TokenIds(10), "holds other values"),
        (KEEP.float(), TokenIds(10), "is float32"),
        (KEEP - 1, Labels(3), "holds other values"),
        (KEEP * 0 - 100, Labels(3), "fewer than 1 other than -100"),
        (BOXES[:, :3], Boxes(0, 64), "no last dimension of 4"),
        (BOXES, Boxes(0, 32), "outside the range"),
        (BOXES.flip(1), Boxes(0, 64), "side below"),
    ],
)
def test_an_example_that_breaks_its_guarantee_is_refused(data, guarantee, words):
    with pytest.raises(InputError, match=words):
        fxnan.analyze(lambda data: data * 1.0, data, ranges={"data": guarantee})


@pytest.mark.parametrize(
    "build",
    [
        lambda: TokenIds(0),
        lambda: TokenIds(10, pad=10),
        lambda: Labels("10"),
        lambda: Labels(3, ignore_index=None),
        lambda: Mask(at_least=-1),
        lambda: Mask(dim=()),
        lambda: Mask(keep="yes"),
        lambda: Boxes(5, 1),
        lambda: Boxes(0, INF),
        lambda: Boxes(0, 1, min_size=0),
    ],
)
def test_a_guarantee_that_makes_no_sense_is_refused(build):
    with pytest.raises(InputError):
        build()


@pytest.mark.parametrize("as_dict", [False, True])
def test_ranges_from_a_data_loader(as_dict):
    x, y = torch.linspace(2, 9, 12).view(12, 1), torch.linspace(1, 3, 12).view(12, 1)
    rows = (
        [{"input": a, "target": b, "id": "row"} for a, b in zip(x, y, strict=True)] if as_dict else TensorDataset(x, y)
    )
    loader = DataLoader(rows, batch_size=5, shuffle=True)
    options = {"loss_fn": lambda output, target: (output / target).sum(), "target": y[:5]}
    model, state = nn.Linear(1, 1), torch.get_rng_state()

    report = fxnan.analyze(model, x[:5], batches=loader, **options)
    assert report.ok and "`input` is in [2, 9] (seen in the example and 3 batches)" in report.assumptions
    assert torch.equal(torch.get_rng_state(), state)
    assert not fxnan.analyze(model, x[:5], **options).ok
    assert not fxnan.analyze(model, x[:5], batches=loader, ranges={"target": (0, 3)}, **options).ok


def test_only_a_few_of_endless_batches_are_read():
    def endless():
        for number in range(1, 10**9):
            yield torch.full((2,), float(number))

    assert "`x` is in [1, 8]" in str(fxnan.analyze(lambda x: x.log(), torch.ones(2), batches=endless()))


@pytest.mark.parametrize(
    ("batches", "words"),
    [
        ([], "is empty"),
        (torch.ones(2), r"write \[batch\]"),
        (3, "not int"),
        ([{"image": torch.ones(2)}], "batch.image, which matches none"),
        ([torch.ones(2), torch.tensor([math.nan])], "`x` already holds Inf or NaN in batch 1"),
    ],
)
def test_bad_batches_are_refused(batches, words):
    with pytest.raises(InputError, match=words):
        fxnan.analyze(lambda x: x.log(), torch.ones(2), batches=batches)
