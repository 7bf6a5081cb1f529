"""The examples run as a user would run them, and say what the docs promise."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def run(name):
    done = subprocess.run(
        [sys.executable, f"examples/{name}.py"], cwd=ROOT, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.mark.parametrize(
    ("name", "anomaly", "expected"),
    [
        ("1_mri_batch_norm", "returned nan values", ["error[zero-variance]", "volume = norm(volume)"]),
        pytest.param(
            "2_gan_discriminator",
            "between 0 and 1",
            ["error[bce-swapped]", "self.criterion(torch.ones_like"],
            marks=pytest.mark.slow,
        ),
        ("3_objectness_scaling", "inplace operation", ["error[zero-denominator]", "error[inplace-write]", "needed at"]),
        pytest.param(
            "4_face_margin", "returned nan values", ["[inverse-domain]", "return torch.acos("], marks=pytest.mark.slow
        ),
        pytest.param(
            "5_box_head",
            "SmoothL1LossBackward",
            ["error[log-domain]", "return (sides / 32).log()"],
            marks=pytest.mark.slow,
        ),
    ],
)
def test_story(name, anomaly, expected):
    sections = [part.partition("\n") for part in run(name).split("=== ")[1:]]

    def said(title):
        return [text for heading, _, text in sections if heading == title]

    assert anomaly in "".join(said("detect_anomaly says"))
    assert all(text in "".join(said("fxnan says")) for text in expected)
    assert said("with the fix") and all("detect_anomaly says nothing" in text for text in said("with the fix"))


@pytest.mark.inductor
def test_the_readme_shows_what_its_examples_print():
    output = run("quickstart")
    for arguments in (["examples/train.py"], ["--on-fault", "rewind", "examples/rescue.py"]):
        command = [sys.executable, "-m", "fxnan", "run", *arguments]
        output += subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stderr
    assert "The weights are still finite: True" in output
    shown = [block.partition("```")[0] for block in (ROOT / "README.md").read_text().split("```text\n")[1:]]
    assert len(shown) == 3 and all(part in output for block in shown for part in re.split(r" +\.\.\.\n", block)), output


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("trainer", ["loss_utils.py", "every label is ignored", "the step is skipped", ": [-100]"]),
        pytest.param(
            "lightning_module",
            ["at global step 1, micro-batch 1", "/ present.sum(1)", "samples: 2"],
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_callback(name, expected):
    output = run(name)
    assert all(text in output for text in [*expected, "The weights are still finite: True"]), output


REPLAY = """
import sys, fxnan
from examples.lora import build
capture, model = fxnan.load_capture(sys.argv[1]), build().train()
assert not model.load_state_dict(capture.state, strict=False).unexpected_keys and len(capture.state) == 12
with capture.conditions():
    print("the loss is", model(*capture.args, **capture.kwargs).loss.item())
"""


def test_a_lora_run_names_its_bad_row_and_its_capture_fails_in_a_new_process(tmp_path):
    def python(*arguments):
        done = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)
        return done.stdout + done.stderr

    said = python("-m", "fxnan", "run", "--capture-dir", tmp_path, "examples/lora.py")
    assert "sample 2 of the data set holds no label but -100 in `labels`" in said, said
    assert "the loss is nan" in (said := python("-c", REPLAY, tmp_path)), said
