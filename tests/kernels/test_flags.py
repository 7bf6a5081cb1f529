"""Every kind of flag is tried in every kind of kernel and in each dtype."""

import itertools

import pytest
import torch

import fxnan
from tests.kernels.layouts import LAYOUTS, writing_flags
from tests.kernels.programs import PROGRAMS, results
from tests.lines import is_culprit
from tests.runtime.common import EAGER, assert_same, event_of

DTYPES = ["float32", "float16", "bfloat16"]
IN_THE_GATE = [("loss", "split", "bfloat16"), ("output", "rows", "float16"), ("slope", "dynamic", "float32")]
CASES = [
    case if case in IN_THE_GATE else pytest.param(*case, marks=pytest.mark.slow)
    for case in itertools.product(PROGRAMS, LAYOUTS, DTYPES)
]


def arguments(program, shape, dtype, device, fault=None, position=None):
    generator = torch.Generator().manual_seed(0)
    x, scale = (torch.rand(shape, generator=generator) + 0.5 for _ in range(2))
    if fault is not None:
        x.view(-1)[position], scale.view(-1)[position] = fault.x, fault.scale
    return x.to(device, dtype).requires_grad_(program.learns_x), scale.to(device, dtype).requires_grad_()


def blame(event):
    return event.file, event.line, event.phase, event.kind, event.samples


@pytest.mark.parametrize(("program", "layout", "dtype"), CASES)
def test_a_healthy_step_is_plain_inductors_and_a_fault_is_the_cpus(program, layout, dtype, launches, set_flags):
    program, layout, dtype = PROGRAMS[program], LAYOUTS[layout], getattr(torch, dtype)
    plain, guarded, on_cpu = (
        torch.compile(program.function, backend=backend, fullgraph=True, dynamic=len(layout.shapes) > 1)
        for backend in ("inductor", fxnan.Guard(), EAGER)
    )
    half = ("backward", "gradient") if program.is_backward else ("forward", "loss", "output")
    sources = set()
    for shape in layout.shapes:
        launches.clear()
        expected = results(plain, arguments(program, shape, dtype, "sim"))
        assert not writing_flags(launches)
        assert_same(results(guarded, arguments(program, shape, dtype, "sim")), expected)
        assert not {flag for flag in set_flags if flag[0] in half}
        own = [launch for launch in launches if launch.is_backward == program.is_backward]
        assert layout.is_shown_by(own, shape), [(launch.name, launch.sizes) for launch in own]
        sources.add(tuple(launch.source for launch in launches))

        eager = results(program.function, arguments(program, shape, dtype, "cpu"))
        torch.testing.assert_close(expected, eager, rtol=max(1e-5, 4 * torch.finfo(dtype).eps), atol=1e-5)

        for fault, position in itertools.product(program.faults, (0, -1)):
            event = event_of(guarded, *arguments(program, shape, dtype, "sim", fault, position))
            assert {flag for flag in set_flags if flag[0] in half} == fault.flags
            assert is_culprit(event) and event.replayed
            assert blame(event) == blame(event_of(on_cpu, *arguments(program, shape, dtype, "cpu", fault, position)))
            set_flags.clear()
    assert len(sources) == 1
