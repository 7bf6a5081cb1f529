"""`fxnan.run` gives each run its cause, and leaves the healthy ones alone."""

import contextlib
import random
import warnings

import numpy as np
import pytest
import torch

import fxnan
from fxnan.report.text import render_event
from fxnan.runtime.diagnosis import diagnose
from fxnan.runtime.diagnosis.causes import CAUSES
from tests.lines import is_culprit
from tests.runtime.diagnosis import failing, healthy


def seeded(run):
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    return run()


@pytest.mark.parametrize("name", failing.RUNS)
@pytest.mark.filterwarnings("ignore::fxnan.GrowthWarning")
def test_a_run_that_fails(name):
    run, cause, says, early, culprit, attributes = failing.RUNS[name]
    with pytest.raises((fxnan.NonFiniteError, AssertionError)), fxnan.run() as session:
        seeded(run)
    (event,) = session.faults
    message = render_event(event)
    print(message, session.warnings)
    assert event.diagnosis.cause == cause, message
    assert {key: getattr(event.diagnosis, key) for key in attributes} == attributes, message
    assert all(each in message for each in says), message
    assert not culprit or is_culprit(event), message
    assert not early or [warning.step < event.step for warning in session.warnings if warning.steps_left] == [True]
    if cause in ("data", "divergence"):
        assert "clamp" not in event.fix and "float" not in event.fix


@pytest.mark.parametrize("name", healthy.RUNS)
def test_a_healthy_run_is_left_alone(name, capsys):
    def outcome(context):
        torch.compiler.reset()
        with warnings.catch_warnings(record=True) as caught, context:
            state = seeded(healthy.RUNS[name]).state_dict()
        assert not [each for each in caught if "fxnan" in each.category.__module__], caught[0].message
        return state, capsys.readouterr().out

    plain, followed = outcome(contextlib.nullcontext()), outcome(session := fxnan.run())
    torch.testing.assert_close(followed[0], plain[0], rtol=0, atol=0)
    assert followed[1] == plain[1] and not session.faults and not session.warnings


@pytest.mark.parametrize("name", list(failing.RUNS)[::4])
@pytest.mark.filterwarnings("ignore::fxnan.GrowthWarning")
def test_no_cause_depends_on_those_that_were_tested_before_it(name, monkeypatch):
    def after_all_others_in_reverse(case):
        for _, test in [CAUSES[rank] for rank in sorted(CAUSES, reverse=True)]:
            test(case)
        return concluded(case)

    concluded = diagnose._concluded
    monkeypatch.setattr(diagnose, "_concluded", after_all_others_in_reverse)
    with pytest.raises((fxnan.NonFiniteError, AssertionError)), fxnan.run() as session:
        seeded(failing.RUNS[name][0])
    assert session.faults[0].diagnosis.cause == failing.RUNS[name][1]
