"""Calls that reach each rule, on a 4x6 tensor `x` and a second one `y`."""

import math

import pytest
import torch
import torch.nn.functional as F


def image(x):
    return x.view(1, 2, 3, 4)


def labels(x):
    return torch.arange(len(x))


def assigned(x, y):
    out = x.clone()
    out[1] = y[0]
    out[:, 2:4].mul_(2)
    return out


# These never make Inf or NaN from moderate operands, forward or backward.
HEALTHY = {
    **{
        name: lambda x, y, name=name: getattr(torch, name)(x)
        for name in "neg abs sign floor ceil round trunc relu sigmoid tanh erf erfc sin cos atan asinh square".split()
    },
    **{
        name: lambda x, y, name=name: getattr(F, name)(x)
        for name in (
            "gelu silu elu selu celu leaky_relu relu6 hardtanh hardswish hardsigmoid mish softplus softsign logsigmoid "
            "tanhshrink softshrink hardshrink glu normalize dropout alpha_dropout"
        ).split()
    },
    **{
        name: lambda x, y, name=name: getattr(torch, name)(x, 1)
        for name in "sum mean amax amin var std softmax log_softmax logsumexp cumsum".split()
    },
    **{name: lambda x, y, name=name: getattr(torch, name)(x, 1)[0] for name in "max min sort median cummax".split()},
    **{
        name: lambda x, y, name=name: getattr(torch, name)(x, y)
        for name in "add sub mul maximum minimum copysign logaddexp".split()
    },
    **{
        name: lambda x, y, name=name: getattr(F, name)(x, y)
        for name in "mse_loss l1_loss smooth_l1_loss huber_loss cosine_similarity pairwise_distance".split()
    },
    "max of all": lambda x, y: x.max() - y.min(),
    "median of all": lambda x, y: x.median(),
    "wide logsumexp": lambda x, y: (100 * x).logsumexp(1),
    "gelu tanh": lambda x, y: F.gelu(x, approximate="tanh"),
    "alpha": lambda x, y: torch.add(x, y, alpha=0.3) + torch.rsub(x, 2.5),
    "addcmul": lambda x, y: torch.addcmul(x, x, y, value=0.1) + torch.lerp(x, y, 0.3),
    "cube": lambda x, y: x**3 + y**4,
    "clamp": lambda x, y: x.clamp(-0.3, 0.7) + x.clamp(min=y),
    "compare": lambda x, y: x * ((x < y) | (x >= 0.1) & ~(x == y) ^ (y != 0)),
    "where": lambda x, y: torch.where(x > y, x, y * 2).masked_fill(x < 0, 3.0),
    "nan_to_num": lambda x, y: x.nan_to_num(),
    "remainder": lambda x, y: x % 0.7 + torch.fmod(y, 1.5) + torch.div(x, 0.3, rounding_mode="floor"),
    "casts": lambda x, y: x.double().float() + y.clamp(-99, 99).long() + y.bool(),
    "norms": lambda x, y: x.norm(dim=1) + x.norm(p=1, dim=1) + x.norm(p=math.inf, dim=1),
    "topk": lambda x, y: x.topk(2).values + x.argmax(1, keepdim=True),
    "matmul": lambda x, y: x @ y.T,
    "linear": lambda x, y: F.linear(x, y, y[:, 0]),
    "bmm": lambda x, y: torch.baddbmm(x[None, :, :4], x[None], y.T[None], alpha=0.5),
    "conv": lambda x, y: F.conv2d(image(x), y.view(3, 2, 2, 2), y[0, :3], padding=1),
    "grouped conv": lambda x, y: F.conv2d(image(x), y.view(6, 1, 2, 2), groups=2),
    "transposed conv": lambda x, y: F.conv_transpose2d(image(x), y.view(2, 3, 2, 2), stride=2),
    "max pool": lambda x, y: F.max_pool2d(image(x), 2, 1, 1),
    "avg pool": lambda x, y: F.avg_pool2d(image(x), 2, 1, 1).sum() + F.adaptive_avg_pool2d(image(x), 2).sum(),
    "nearest": lambda x, y: F.interpolate(image(x), scale_factor=2),
    "bilinear": lambda x, y: F.interpolate(image(x), scale_factor=1.7, mode="bilinear"),
    "pad": lambda x, y: F.pad(x, (1, 2), value=2.0).sum() + F.pad(x, (1, 1), mode="reflect").sum(),
    "fold": lambda x, y: F.fold(F.unfold(image(x), 2), (3, 4), 2),
    "layer norm": lambda x, y: F.layer_norm(x, (6,), y[0], y[1]),
    "rms norm": lambda x, y: F.rms_norm(x, (6,), y[0], 1e-5),
    "group norm": lambda x, y: F.group_norm(image(x), 2, y[0, :2], y[1, :2]),
    "batch norm": lambda x, y: F.batch_norm(x, x.new_zeros(6), x.new_ones(6), y[0], y[1], training=True),
    "batch norm in eval": lambda x, y: F.batch_norm(x, x.new_zeros(6), x.new_ones(6), y[0], y[1]),
    "instance norm": lambda x, y: F.instance_norm(image(x)),
    "attention": lambda x, y: F.scaled_dot_product_attention(image(x), image(y), image(y), is_causal=True),
    "attention with dropout": lambda x, y: F.scaled_dot_product_attention(image(x), image(y), image(y), dropout_p=0.2),
    "cross entropy": lambda x, y: F.cross_entropy(x, labels(x)),
    "smoothed cross entropy": lambda x, y: F.cross_entropy(x, labels(x), x.new_ones(6), label_smoothing=0.1),
    "bce with logits": lambda x, y: F.binary_cross_entropy_with_logits(x, y.detach().sigmoid()),
    "kl": lambda x, y: F.kl_div(x.log_softmax(1), y.detach().softmax(1), reduction="batchmean"),
    "gumbel": lambda x, y: F.gumbel_softmax(x.float()),
    "noise": lambda x, y: x * torch.rand_like(x) + torch.randn_like(x) + torch.empty_like(x).uniform_(-2, 3),
    "index": lambda x, y: x[labels(x) // 2] + x.gather(1, labels(x)[:, None]) + F.embedding(labels(x), y),
    "scatter": lambda x, y: x.scatter_add(0, labels(x)[:, None].expand(4, 6) // 2, y).index_add(0, labels(x), y),
    "pieces": lambda x, y: torch.cat([x, y.sigmoid()], 1)[:, 6:] + torch.stack([x, y])[0].tril().flip(0).roll(1, 1),
    "assignment": assigned,
}

# These have a pole, an edge to their domain, or an exponential.
HAZARDOUS = {
    **{
        name: lambda x, y, name=name: getattr(torch, name)(x)
        for name in (
            "exp exp2 expm1 log log2 log10 log1p sqrt rsqrt reciprocal asin acos atanh acosh sinh cosh tan erfinv logit"
        ).split()
    },
    **{f"power {p}": lambda x, y, p=p: x**p for p in (-2, -1, -0.5, 0.3, 0.5, 1.5, 2.5)},
    **{
        name: lambda x, y, name=name: getattr(torch, name)(x, y)
        for name in "div pow atan2 xlogy hypot remainder fmod".split()
    },
    "elu of NaN": lambda x, y: F.elu(x.sqrt()),
    "power of two": lambda x, y: 2**x,
    "logit with eps": lambda x, y: torch.logit(x, 1e-6),
    "products": lambda x, y: x.detach().prod(1) + y.detach().cumprod(1).sum(1),
    "softmax by hand": lambda x, y: (e := (x - x.amax(1, keepdim=True)).exp()) / e.sum(1, keepdim=True),
    "min-max": lambda x, y: (x - x.min()) / (x.max() - x.min()),
    "share": lambda x, y: x.abs() / x.abs().sum(1, keepdim=True),
    "cosine": lambda x, y: F.normalize(x) @ F.normalize(y).T,
    "masked log": lambda x, y: torch.where(x > 0, x.log(), y),
    "masked division": lambda x, y: (x / y).masked_fill(y == 0, 0),
    "masked softmax": lambda x, y: x.masked_fill(y > 0, -math.inf).softmax(1),
    "causal softmax": lambda x, y: (x + x.new_full((4, 6), -math.inf).triu(1)).log_softmax(1),
}


def ctc(x, **options):
    return F.ctc_loss(x.float()[:, None].log_softmax(2), torch.tensor([[1, 1, 2]]), [4], [3], **options)


def lstm(x, y):
    weights = [y[:, :3].repeat(2, 1), y[:, 3:5].repeat(2, 1), y.flatten()[:8], y.flatten()[8:16]]
    state = [y[:2, :2][None].float()] * 2
    return torch.lstm(x.view(4, 2, 3).float(), state, [w.float() for w in weights], True, 1, 0.0, True, False, False)


def stepped(optimizer, x, y):
    weight = x.detach().clone()
    weight.grad = y.detach().clone()
    optimizer([weight], fused=True).step()
    return weight


def vision(name, x, *args):
    boxes = torch.tensor([[0.0, 0.0, 0.0, 2.5, 1.5], [0.0, -1.0, 1.0, 9.0, 9.0]])
    return getattr(pytest.importorskip("torchvision").ops, name)(x.float().view(1, 4, 2, 3), boxes, *args)


def positive(x):
    return x.float().abs().clamp(1e-3, 1e3).nan_to_num(1.0)


# The rules that no sample in PyTorch's OpInfo reaches.
OTHERS = {
    "native dropout": lambda x, y: torch.native_dropout(x, 0.3, True)[0],
    "sparse embedding": lambda x, y: F.embedding(labels(x) // 2, x, sparse=True) * y,
    "windows": lambda x, y: x * torch.hann_window(6) * torch.hamming_window(6) * torch.kaiser_window(6),
    "more windows": lambda x, y: x * torch.blackman_window(6) * torch.bartlett_window(6) * torch.eye(4, 6),
    "triangles": lambda x, y: x[tuple(torch.tril_indices(4, 6))].sum() + x[tuple(torch.triu_indices(4, 6))].sum(),
    "shifts": lambda x, y: (y.nan_to_num().clamp(-99, 99).long() << 3 >> 1) * x,
    "ctc": lambda x, y: ctc(x),
    "ctc that does not fit": lambda x, y: (
        ctc(x[:, :3], zero_infinity=True)
        + F.ctc_loss(y.float()[:, None].log_softmax(2), torch.ones(1, 3).long(), torch.tensor([4]), torch.tensor([3]))
    ),
    "lstm": lstm,
    "weight norm": lambda x, y: torch._weight_norm(x.float(), y[:, :1].float(), 0),
    "fake quantise": lambda x, y: torch.fake_quantize_per_tensor_affine(x.float(), 0.1, 0, -128, 127),
    "antialiased": lambda x, y: F.interpolate(image(x).float(), size=2, mode="bicubic", antialias=True),
    "integers": lambda x, y: x * torch.randint(-3, 5, (6,)) * torch.randperm(6) * torch.empty(6).random_(2, 7),
    "counts": lambda x, y: (
        torch.poisson(positive(x)) + torch.binomial(positive(x).detach().floor(), positive(y).detach() / 1e3)
    ),
    "gamma": lambda x, y: torch._standard_gamma(positive(x)),
    "dirichlet": lambda x, y: torch.distributions.Dirichlet(positive(x).clamp(min=0.1), validate_args=True).rsample(),
    **{
        f"fused {kind.__name__}": lambda x, y, kind=kind: stepped(kind, x, y)
        for kind in (torch.optim.Adam, torch.optim.AdamW, torch.optim.Adagrad, torch.optim.SGD)
    },
    **{
        name: lambda x, y, name=name: vision(name, x, 2)
        for name in ("roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool")
    },
}
