"""A script that knows nothing of fxnan. One price in its table is the fill value of an export.

fxnan run examples/train.py
"""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

torch.manual_seed(0)
houses = torch.randn(1000, 8)
prices = houses[:, :3].sum(1, keepdim=True)
prices[417] = 1e30
train, _ = random_split(TensorDataset(houses, prices), [900, 100])

model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1))
optimizer = torch.optim.Adam(model.parameters())
for features, price in DataLoader(train, batch_size=32, shuffle=True):
    loss = nn.functional.mse_loss(model(features), price)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.3f}")
