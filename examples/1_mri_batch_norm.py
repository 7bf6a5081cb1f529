"""A 3D network for MRI scans gets NaN from a batch norm's backward, while its inputs and loss are finite.

A blank scan has no variance, and there each norm layer multiplies the gradient by 1/sqrt(eps).
"""

import torch
import torch.nn.functional as F
from story import tell
from torch import nn


class ScanNet(nn.Module):
    def __init__(self, eps):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv3d(2 if i else 1, 2, 3, padding=1, bias=False) for i in range(26))
        self.norms = nn.ModuleList(nn.BatchNorm3d(2, eps=eps) for _ in self.convs)
        self.diagnose = nn.Linear(2, 2)

    def forward(self, volume, diagnosis):
        for conv, norm in zip(self.convs, self.norms, strict=True):
            volume = conv(volume)
            volume = norm(volume)
            volume = F.silu(volume)
        return F.cross_entropy(self.diagnose(volume[:, :, 0, 0, 0]), diagnosis)


torch.manual_seed(0)
volume, diagnosis = torch.rand(2, 1, 4, 4, 4), torch.tensor([0, 1])
tell(
    ScanNet(eps=1e-5),
    ScanNet(eps=1e-2),
    (volume, diagnosis),
    failing=(torch.zeros_like(volume), diagnosis),
    ranges={"volume": (0, 1), "diagnosis": (0, 1)},
)
