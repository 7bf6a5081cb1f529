"""A face recognition head adds a margin to an angle, and acos has no finite slope at a cosine of 1.

That happens once a face's embedding lands on its identity's centre: when training succeeds.
"""

import torch
import torch.nn.functional as F
from story import tell
from torch import nn


class MarginHead(nn.Module):
    def __init__(self, limit):
        super().__init__()
        self.identities = nn.Parameter(torch.eye(3, 4))
        self.limit = limit

    def forward(self, embedding, person):
        similarity = F.normalize(embedding) @ F.normalize(self.identities).T
        angle = torch.acos(similarity.clamp(-self.limit, self.limit) if self.limit else similarity)
        angle = angle + 0.5 * F.one_hot(person, 3)
        return F.cross_entropy(64 * angle.cos(), person)


torch.manual_seed(0)
person = torch.arange(3)
tell(MarginHead(limit=None), MarginHead(limit=1 - 1e-6), (torch.randn(3, 4), person), failing=(torch.eye(3, 4), person))
