"""A detector rescales its objectness scores to [0, 1] for BCE, and a flat image makes that 0/0.

With that mended comes "modified by an inplace operation": a weight changes between forward and backward.
"""

import torch
import torch.nn.functional as F
from story import tell
from torch import nn


class Objectness(nn.Module):
    def __init__(self, floor):
        super().__init__()
        self.trunk = nn.Conv2d(3, 4, 1)
        self.cells = nn.Conv2d(4, 1, 1)
        self.floor = floor

    def forward(self, image, present):
        raw = self.cells(self.trunk(image)).flatten(1)
        least, most = raw.amin(1, keepdim=True), raw.amax(1, keepdim=True)
        chance = (raw - least) / (most - least + self.floor)
        return F.binary_cross_entropy(chance, present)


class ClipsTooLate(Objectness):
    def forward(self, image, present):
        loss = super().forward(image, present)
        with torch.no_grad():
            self.cells.weight.clamp_(-1, 1)
        return loss


class ClipsFirst(Objectness):
    def forward(self, image, present):
        with torch.no_grad():
            self.cells.weight.clamp_(-1, 1)
        return super().forward(image, present)


torch.manual_seed(0)
image, present = torch.rand(2, 3, 4, 4), torch.randint(2, (2, 16)).float()
tell(Objectness(floor=0), Objectness(floor=1e-6), (image, present), failing=(torch.ones_like(image), present))
tell(ClipsTooLate(floor=1e-6), ClipsFirst(floor=1e-6), (image, present))
