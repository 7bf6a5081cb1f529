"""DDP and FSDP2 under torchrun: a fault on rank 1 stops or skips on both, and neither hangs."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fxnan

DIVISION = ["zero-denominator", 1, True, "blocks.1", [2], True]
SKIPPED = [True, False, True]


def launch(folder, compiler, device, names):
    """What each of the two ranks saw, by scenario."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command = [
        *torchrun,
        "--nproc-per-node",
        "2",
        "-m",
        "tests.runtime.respond.ranks",
        folder,
        compiler,
        device,
        *names,
    ]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    run = subprocess.run(
        command, cwd=Path(__file__).parents[3], env=environment, capture_output=True, text=True, timeout=900
    )
    assert run.returncode == 0, run.stderr
    ranks = [json.loads((folder / f"{rank}.json").read_text()) for rank in (0, 1)]
    return {name: [rank[name] for rank in ranks] for name in names}


def assert_both_skipped(outcomes):
    for name, ranks in outcomes.items():
        for seen in ranks:
            assert (seen["steps"], seen["finite"], seen["raised"]) == (SKIPPED, True, name.endswith("raise")), name
            assert seen["events"] == ranks[1]["events"] and [event[1] for event in seen["events"]] == [1], name
            assert name.endswith("loss") or seen["events"] == [DIVISION], name
        # DDP sends rank 0's statistics to all as a step begins.
        for seen in ranks[: 1 if name.startswith("ddp") else 2]:
            assert not seen["statistics"][1], name


def test_two_ranks(tmp_path):
    skipping = [
        *(f"ddp_outside-{plan}" for plan in ("raise", "skip", "disagree", "loss", "window")),
        *(f"fsdp_blocks-{plan}" for plan in ("raise", "skip", "loss", "window")),
        *("ddp_inside-window", "fsdp_whole-skip", "fsdp_mixed-window"),
        *(f"ddp_watched-{plan}" for plan in ("raise", "skip", "loss", "window")),
        *(f"fsdp_watched-{plan}" for plan in ("raise", "loss", "window")),
    ]
    steps = {
        "ddp_outside-scaled": [False, True, False],
        "ddp_watched-scaled": [False, True, False],
        "fsdp_blocks-scaled": [False, True, False],
        "fsdp_watched-scaled": [False, True, False],
        "unequal_windows": [True, False],
        "one_rank_uncompiled": [True, True, False],
    }
    seen = launch(
        tmp_path,
        "aot_eager",
        "cpu",
        [*skipping, *steps, "one_rank_evaluates", "joined", "optimizer_fails"],
    )

    assert_both_skipped({name: seen[name] for name in skipping})
    for wrap in ("ddp_outside", "ddp_watched", "fsdp_blocks"):  # one capture, of the batch that failed
        (folder,) = (tmp_path / wrap).iterdir()
        assert fxnan.load_capture(folder).args[1].flatten().tolist() == [1, 1, 0, 1], wrap
        assert next(iter(fxnan.load_capture(folder).state.values())).shape == (4, 4), wrap
    for name, expected in steps.items():
        assert [(rank["steps"], rank["events"]) for rank in seen[name]] == [(expected, [DIVISION])] * 2, name
    assert [(rank["steps"], len(rank["events"])) for rank in seen["one_rank_evaluates"]] == [
        ([True] * 2, n) for n in (0, 1)
    ]
    assert [rank["steps"] for rank in seen["joined"]] == [SKIPPED, [*SKIPPED, True]]
    assert [rank["events"][0][1] for rank in seen["joined"]] == [None, 1]
    for rank in seen["optimizer_fails"]:
        assert (rank["raised"], [event[:2] for event in rank["events"]]) == (1, [["non-finite-update", 1]])


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.inductor), pytest.param("cuda", marks=pytest.mark.gpu)]
)
@pytest.mark.slow
def test_two_ranks_with_inductor(tmp_path, device):
    if device == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    assert_both_skipped(launch(tmp_path, "inductor", device, ["ddp_outside-raise", "fsdp_blocks-skip"]))
