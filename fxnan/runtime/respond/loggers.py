"""Hand a run's faults and warnings to Python's logging, and to the TensorBoard writers and W&B run that are open.

fxnan imports neither library. A writer is looked for only once there is something to tell it.
"""

import gc
import logging
import sys
from typing import Any

from fxnan.runtime.journal.notices import notify

_LOG = logging.getLogger("fxnan")
_LOG.addHandler(logging.NullHandler())
_WRITERS = ("torch.utils.tensorboard.writer", "tensorboardX.writer")


def log(kind: str, line: str, step: int | None) -> None:
    """`kind` is an action, or "warning". The `line` sums the matter up."""
    _LOG.log(logging.ERROR if kind == "raise" else logging.WARNING, "%s: %s", kind, line)
    try:
        for writer in _open_writers():
            writer.add_scalar(f"fxnan/{kind}", 1, step)
            writer.add_text("fxnan/summary", f"    {kind}: {line}", step)  # the indent keeps it from being Markdown
            writer.flush()
        if (run := getattr(sys.modules.get("wandb"), "run", None)) is not None:
            run.log({f"fxnan/{kind}": 1, "fxnan/summary": f"{kind}: {line}"}, commit=False)  # its step stays
    except Exception as error:  # a logger on a full disk must not hide the fault
        notify(f"fxnan could not log a fault: {error!r}")


def _open_writers() -> list[Any]:
    kinds = list(filter(None, (getattr(sys.modules.get(name), "SummaryWriter", None) for name in _WRITERS)))
    for kind in kinds:
        kinds += kind.__subclasses__()
    writers = [thing for thing in gc.get_referrers(*kinds) if type(thing) in kinds] if kinds else []
    return [writer for writer in writers if getattr(writer, "file_writer", None) is not None]
