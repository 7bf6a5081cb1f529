"""Find a NaN before training with `analyze`, then catch it during training with the guarded backend."""

import torch
from torch import nn

import fxnan


class Scorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(8, 1)

    def forward(self, tokens, keep):
        score = self.head(tokens).squeeze(-1)
        pooled = (score * keep).sum(1) / keep.sum(1)
        return pooled.square().mean()


torch.manual_seed(0)
model = Scorer()
tokens, keep = torch.randn(4, 5, 8), torch.ones(4, 5, dtype=torch.bool)

print(fxnan.analyze(model, (tokens, keep)))

print("\nTraining under torch.compile (the first step compiles) ...")
step = torch.compile(model, backend=fxnan.guarded)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for number in range(4):
    keep[2] = number != 2  # one batch holds a sample that is all padding
    optimizer.zero_grad()
    try:
        loss = step(tokens, keep)
        loss.backward()
    except fxnan.NonFiniteError as error:
        print(f"step {number}: {error}")
        continue
    optimizer.step()
    print(f"step {number}: loss {loss.item():.4f}")

print("The weights are still finite:", all(bool(weight.isfinite().all()) for weight in model.parameters()))
