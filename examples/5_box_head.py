"""A box head's smooth L1 loss is blamed for a NaN that the targets brought with them.

A flip has left one box with x2 < x1, and the target is the log of its width.
"""

import torch
import torch.nn.functional as F
from story import tell
from torch import nn


class BoxHead(nn.Module):
    def __init__(self, least_side):
        super().__init__()
        self.regress = nn.Linear(16, 2)
        self.least_side = least_side

    def encode(self, corners):
        sides = corners[:, 1] - corners[:, 0]
        if self.least_side:
            sides = sides.clamp_min(self.least_side)
        return (sides / 32).log()

    def forward(self, pooled, corners):
        wanted = self.encode(corners)
        return F.smooth_l1_loss(self.regress(pooled), wanted)


torch.manual_seed(0)
pooled, corners = torch.randn(2, 16), torch.tensor([[[10.0, 20], [50, 90]], [[5, 5], [40, 30]]])
flipped = corners.clone()
flipped[0, :, 0] = 100 - flipped[0, :, 0]
tell(BoxHead(None), BoxHead(1.0), (pooled, corners), failing=(pooled, flipped), ranges={"corners": (0, 100)})
