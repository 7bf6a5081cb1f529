"""Random programs over 4x4 tensors: two inputs `x` and `y`, a weight `w`, and a mask that keeps an element a row."""

import math
import re
from typing import NamedTuple

import torch
import torch.nn.functional as F
from hypothesis import strategies as st

import fxnan

INF = math.inf
NAMES = {"torch": torch, "F": F, "INF": INF}

# `a` and `b` are earlier results, and `m` is the mask.
STEPS = """
a + b; a - b; a * b; a / b; a / (b + 1e-3); a / (b.abs() + 1e-6); a * a; 0.5 * a * a; a**2; a**3; 1 - a; -a; 30 * a
a + 1e-8; a.reciprocal(); a.abs(); a.relu(); a.sigmoid(); a.tanh(); a.exp(); a.expm1(); a.log(); a.log1p(); a.sqrt()
a.rsqrt(); a**1.5; a**-1; a.abs() ** b; a.sin(); a.acos(); a.atanh(); torch.atan2(a, b); torch.hypot(a, b); a.erf()
a.lgamma(); F.softplus(a); F.gelu(a); F.silu(a); F.elu(a); F.logsigmoid(a); torch.xlogy(a, b); torch.logaddexp(a, b)
torch.maximum(a, b); torch.minimum(a, b); a.clamp(min=0); a.clamp(min=1e-6); a.clamp(-1, 1); a.nan_to_num(); a.detach()
a.clamp(max=INF); a.floor(); a.sign(); torch.lerp(a, b, 0.3); F.smooth_l1_loss(a, b, reduction='none')
torch.where(a > 0, b, a); torch.where(a <= b, a, 1.0); torch.where(m, a, b); torch.where(a.isfinite(), a, 0.0)
a.masked_fill(b == 0, 2.0); a.masked_fill(a.isnan(), 0.0); a.masked_fill(~m, 0.0); a.masked_fill(~m, -INF)
a.masked_fill(m, -INF); a.masked_fill(~m.T, -INF); a.masked_fill(~m, -INF).softmax(1); a.masked_fill(m, 0.0)
a.masked_fill(m, -INF).softmax(1); a.masked_fill(a < a.topk(2).values[:, 1:], -INF); a * m; a * m + ~m; a + (a == 0)
a * (b > 0); a.index_put((a == 0,), a.new_ones(())); a / m.sum(1, keepdim=True); a / m.sum(0); a / m[:, 1:].sum(1)
a + torch.full_like(a, -INF).triu(1); torch.full_like(a, -INF).scatter(1, b.argmax(1, keepdim=True), a[:, :1])
a.T; a.flip(1); torch.cat([a, b])[2:6]; torch.stack([a, b]).amax(0); a[:, 2:3] - a[:, :1]; a[b.argmax(1)]; a.tril()
a.gather(1, b.argsort(1)); a.view(2, 8).T.reshape(4, 4) if a.is_contiguous() else a; a.diagonal(); a[1]; a[:, -1:]
a.softmax(1); a.softmax(0); a.log_softmax(1); a.softmax(1) @ b; (a.softmax(1) * b).sum(1); a.logsumexp(1); a @ b
a.amax(1, keepdim=True); a.amin(1); a.max(); a.sum(0); a.sum(1, keepdim=True); a.mean(1, keepdim=True); a.var(1)
a.std(1); a.norm(dim=1); a.prod(1); a.cumsum(1); a.cummax(1).values; a.topk(2).values.sum(1, keepdim=True)
a - a.amax(1, keepdim=True); a / a.sum(1, keepdim=True); (a * a).mean(1) - a.mean(1) ** 2; F.normalize(a)
F.cosine_similarity(a, b); F.layer_norm(a, (4,)); a @ a.T + a.new_ones(4).diag(); a.float().to(a.dtype)
a.sort(1).values.diff()[:, :1]; a.abs().cumsum(1)[:, -1:] - a.abs().cumsum(1)
a.sigmoid() * b + (1 - a.sigmoid()) * a; torch.lerp(a, b, a.sigmoid()); a[0] @ a[0]; a.logcumsumexp(1); a.cumprod(1)
a.half().to(a.dtype); F.cross_entropy(a, b.argmax(1)); F.binary_cross_entropy_with_logits(a, b)
b + a.sigmoid() * (a - b); (a * a - 2 * a * b + b * b).sqrt(); (a * a + 4 * (1 - a) * b).sqrt(); (a - a * b / 3).log()
(a * (1 - a)).sqrt(); (a * a).sum(1) / 4 - (a.sum(1) / 4) ** 2; a / (a * a).sum(1, keepdim=True).add(1e-6).sqrt()
a * ((a * a).mean(1, keepdim=True) + 1e-6).rsqrt(); a / torch.where((n := a.norm(dim=1, keepdim=True)) == 0, 1.0, n)
(a - a.T) / (a.max() - a.min()); (a - torch.maximum(a, b)).exp() * b.abs() + (b - torch.maximum(a, b)).exp()
torch.where(a >= b, b, a) - torch.where(a >= b, a, b); (c := a[b.argmax(1)]) - c.amax(0)
1 / (a.sum(0) + (1 - a).cumsum(0)); 1 / (a @ F.pad(b[:, :3], (0, 1), value=1.0))[:, 3:]
F.pad(a[:, :3], (0, 1)).logsumexp(1); (F.pad(a[:3], (0, 0, 0, 1), value=2.0) * b - a).sum(0).log()
torch.einsum('ij,ij->i', a, b); a @ a.new_ones(4, 1); a.sum(1) - (a * b).sum(1) + b.sum(1); a + a.abs(); a * a.sigmoid()
a.sigmoid() * b - b; a.sigmoid() * b.clamp(max=0) + a; a / (a.abs() + b.abs() + 1e-3); a / torch.hypot(a, b)
a * 0.3 - a
(a * b).sum(1) / (a.norm(dim=1) * b.norm(dim=1) + 1e-3); a.cumsum(1) / a.sum(1, keepdim=True)
torch.where(a > b, a - b, 1.0); torch.where(a == b, 1.0, b - a); a - a.sort(1).values[:, -1:]; a - a.topk(1, 0).values
a.log_softmax(1).exp() @ b; b @ a.softmax(0); (a / a.sum(1, keepdim=True)) @ b; F.normalize(a) @ F.normalize(b).T
F.avg_pool1d((a * a)[None], 3, 1, 1)[0] - F.avg_pool1d(a[None], 3, 1, 1)[0] ** 2; a.flip(0) - b.flip(0); a + b - a * b
a.index_put((b > 0,), a.amin().detach()) - a; a.gather(1, a.argmax(1, keepdim=True)) - a; a.add(b, alpha=-1)
(-a.relu()).exp() + (a - a.relu()).exp(); torch.cat([a[:2], b[2:]]) - torch.cat([b[:2], a[2:]]); 4 - m.sum(1) + a
"""
STEPS = [step.strip() for line in STEPS.strip().splitlines() for step in line.split(";")]
INTERVALS = [(0.0, 1.0), (-1.0, 1.0), (0.25, 4.0), (-100.0, 100.0), (1e-3, 1e3), (-8.0, -0.5)]
DTYPES = [torch.float32, torch.float32, torch.float64, torch.bfloat16, torch.float16]


class Program(NamedTuple):
    lines: list
    dtype: torch.dtype
    intervals: tuple
    seed: int

    def __repr__(self):
        return "\n".join([f"{self.dtype}, x and y in {self.intervals}, seed {self.seed}", *self.source()])

    def source(self):
        yield "v0, v1, v2 = w, x, y"
        for i, (step, first, second) in enumerate(self.lines, 3):
            yield f"a, b = v{max(i - first, 0)}, v{max(i - second, 0)}; v{i} = ({step}).expand(4, 4)"
        yield f"loss = v{len(self.lines) + 2}.mean()"

    @property
    def uses_weight(self):
        return any(min(i - first, i - second) <= 0 for i, (_, first, second) in enumerate(self.lines, 3))

    @property
    def has_pole(self):
        return any(
            re.search(r"/|\*\*|recip|log|rsqrt|gamma|atanh|exp|half|norm|cosine", step) for step, _, _ in self.lines
        )

    @property
    def ranges(self):
        return {"x": self.intervals[0], "y": self.intervals[1], "m": fxnan.Mask()}

    def function(self, w):
        code = compile("\n".join(self.source()), "<program>", "exec")

        def run(x, y, m):
            names = NAMES | {"w": w, "x": x, "y": y, "m": m}
            exec(code, names)
            return names["loss"]

        return run

    def draws(self, count):
        """A weight and arguments inside the ranges: ends, zeros, repeated values, and ordinary ones."""
        generator = torch.Generator().manual_seed(self.seed)

        def pick(options, *shape):
            return options[torch.randint(len(options), shape, generator=generator)]

        def inside(low, high):
            ordinary = low + (high - low) * torch.rand(3, generator=generator, dtype=torch.float64)
            special = torch.tensor([low, high, 0.0, 1.0, -1.0, 1e-22], dtype=torch.float64).clamp(low, high)
            few = pick(torch.cat([special, ordinary]), int(pick(torch.tensor([1, 2, 3, 9]))))
            return pick(few, 4, 4).to(self.dtype).requires_grad_()

        for _ in range(count):
            mask = torch.rand(4, 4, generator=generator) < pick(torch.tensor([0.0, 0.5, 1.0]))
            mask[torch.arange(4), pick(pick(torch.arange(4), 2), 4)] = True
            yield inside(-10.0, 10.0), (*(inside(*ends) for ends in self.intervals), mask)


_line = st.tuples(st.sampled_from(STEPS), st.sampled_from([1, 1, 1, 2, 3]), st.integers(1, 4))
programs = st.builds(
    Program,
    st.lists(_line, min_size=3, max_size=12),
    st.sampled_from(DTYPES),
    st.tuples(st.sampled_from(INTERVALS), st.sampled_from(INTERVALS)),
    st.integers(0, 2**16),
)
