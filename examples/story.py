"""What the five stories share: run the broken model under `detect_anomaly` and fxnan, then the mended one."""

import re
import warnings

import torch

import fxnan


def anomaly_mode(model, batch):
    """What `detect_anomaly` raises on one step, and the last line of the example that its traceback shows."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            with torch.autograd.detect_anomaly():
                model(*batch).backward()
        except RuntimeError as error:
            shown = re.findall(r'examples.(\w+\.py)", line (\d+), in \w+\n +(.+)', str(caught[-1].message))
            where = "\n  it points at {}:{}: {}".format(*shown[-1]) if shown else ""
            return f"RuntimeError: {str(error).partition(' Hint:')[0]}{where}"
    return "nothing"


def tell(broken, mended, batch, *, failing=None, ranges=None):
    """fxnan sees `batch`. `detect_anomaly` needs a batch that fails, which is `failing` if `batch` does not."""
    report = fxnan.analyze(broken, batch, ranges=ranges)
    print(f"=== detect_anomaly says\n{anomaly_mode(broken, failing or batch)}\n")
    print(f"=== fxnan says\n{report}\n")

    after = fxnan.analyze(mended, batch, ranges=ranges)
    print(f"=== with the fix\n{str(after).splitlines()[0]}")
    print(f"detect_anomaly says {anomaly_mode(mended, failing or batch)}\n")
    if report.ok or not after.ok:
        raise SystemExit(f"the story did not go as told:\n{after}")
