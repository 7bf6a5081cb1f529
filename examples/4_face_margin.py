"""A face recognition head adds a margin to an angle, and acos has no finite slope at a cosine of 1.

That happens once a face's embedding lands on its identity's centre: when training succeeds.
"""

import torch
import torch.nn.functional as F
from story import tell
from torch import nn


class MarginHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.identities = nn.Parameter(torch.eye(3, 4))

    def angle(self, similarity):
        return torch.acos(similarity)

    def forward(self, embedding, person):
        similarity = F.normalize(embedding) @ F.normalize(self.identities).T
        angle = self.angle(similarity) + 0.5 * F.one_hot(person, 3)
        return F.cross_entropy(16 * angle.cos(), person)


class Mended(MarginHead):
    def angle(self, similarity):
        return torch.acos(similarity.clamp(-1 + 1e-6, 1 - 1e-6))


torch.manual_seed(0)
person = torch.arange(3)
tell(MarginHead(), Mended(), (torch.randn(3, 4), person), failing=(torch.eye(3, 4), person))
