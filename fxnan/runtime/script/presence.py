"""Find out whether every rank runs under fxnan. A launcher inside the script may have started the others without it."""

from collections.abc import Sequence

import torch.distributed as dist
from torch import nn

from fxnan._torch.distributed import default_store


class Presence:
    def __init__(self) -> None:
        self._has_announced = False
        self._is_everywhere: bool | None = None

    def announce(self) -> None:
        """Before the first `backward()`, whose reduction then makes each rank wait until all have got this far."""
        if not self._has_announced:
            default_store().set(f"fxnan/{dist.get_rank()}", "")
            self._has_announced = True

    def is_everywhere(self, replicas: Sequence[tuple[nn.Module, bool]]) -> bool:
        """After a `backward()`. One that reduced nothing cannot tell yet, and starts no collective either."""
        if self._is_everywhere is None and any(reduces for _, reduces in replicas):
            self._is_everywhere = default_store().check([f"fxnan/{rank}" for rank in range(dist.get_world_size())])
        return self._is_everywhere is not False
