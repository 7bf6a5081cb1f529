"""A small project, as a user of the first release wrote it."""

import torch
from torch import nn


class Pooled(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(4, 1)

    def forward(self, tokens, keep):
        return ((self.head(tokens).squeeze(-1) * keep).sum(1) / keep.sum(1)).mean()


def build():
    return Pooled(), (torch.randn(3, 5, 4), torch.ones(3, 5, dtype=torch.bool))
