"""A second stage of training sets a wrong learning rate. Try `fxnan run --on-fault rewind examples/rescue.py`."""

import torch
from torch import nn

torch.manual_seed(0)
teacher = torch.randn(10, 4)
model = nn.Sequential(nn.Linear(10, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 4))
optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
for step in range(400):
    if step == 200:
        optimizer.param_groups[0]["lr"] = 1.0  # it was meant to be 1e-3
    features = torch.randn(64, 10)
    loss = nn.functional.cross_entropy(model(features), (features @ teacher).argmax(1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"last loss {loss.item():.2f}")
