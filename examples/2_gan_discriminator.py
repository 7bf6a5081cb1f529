"""A GAN's discriminator has a finite loss and then NaN weights: the arguments of BCELoss are swapped.

A raw convolution in the target's place makes PyTorch raise. The usual next try, a sigmoid, hides the error.
"""

import torch
from story import tell
from torch import nn


class Discriminator(nn.Module):
    def __init__(self, squash):
        super().__init__()
        self.judge = nn.Sequential(nn.Conv2d(3, 4, 3), nn.LeakyReLU(0.2), nn.Conv2d(4, 1, 3), squash)
        self.criterion = nn.BCELoss()

    def forward(self, photo):
        verdict = self.judge(photo)
        return self.criterion(torch.ones_like(verdict), verdict)


class Mended(Discriminator):
    def __init__(self):
        super().__init__(nn.Identity())
        self.criterion = nn.BCEWithLogitsLoss()

    def forward(self, photo):
        verdict = self.judge(photo)
        return self.criterion(verdict, torch.ones_like(verdict))


torch.manual_seed(0)
batch = (2 * torch.rand(4, 3, 8, 8) - 1,)
for squash in (nn.Identity(), nn.Sigmoid()):
    tell(Discriminator(squash), Mended(), batch, ranges={"photo": (-1, 1)})
