"""Write the capture and the report beside this file, as a user of commit 6e0f95b did."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fxnan

torch.manual_seed(0)
x, y, model = torch.randn(12, 3), torch.randn(12, 1), nn.Linear(3, 1)
x[9, 1] = torch.nan
optimizer = torch.optim.SGD(model.parameters(), 0.1)
with fxnan.run(on_fault="skip", capture_dir="captures", output="run.json"):
    for inputs, targets in DataLoader(TensorDataset(x, y), 4):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
