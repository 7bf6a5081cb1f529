"""Write witnesses as a pytest file."""

import base64
import inspect
import io
import os
import re
import textwrap
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from fxnan._util.files import write_atomically
from fxnan.errors import InputError
from fxnan.findings import Finding
from fxnan.graph.devices import under_autocast
from fxnan.graph.program import Program
from fxnan.graph.run import outputs_of, runs_clean
from fxnan.report.regression import runtime
from fxnan.report.regression.subject import BUILD_SEED, built, differences, import_lines, names_behind, own_builder
from fxnan.report.text import plain
from fxnan.witness.evidence import failures_of

_TITLE = (
    '"""Inputs on which a model made Inf or NaN, as fxnan found them. Each test fails until its fault is mended."""'
)
_MOST_INLINE = 2**16  # bytes

Builder = Callable[[], Any]


def write_test(
    path: Path,
    program: Program,
    findings: Sequence[Finding],
    build: Builder | None,
    autocast: Mapping[str, torch.dtype],
) -> None:
    if path.suffix != ".py":
        raise InputError(f"path must name a .py file, such as tests/test_nan.py, not {str(path)!r}")
    if path.exists() and not path.read_bytes().startswith(_TITLE.encode()):
        raise InputError(f"{path} exists, and is no test that fxnan wrote; choose another name")
    if not any(finding.phase == "update" for finding in findings):
        program = replace(program, optimizer=None)
    with under_autocast(autocast):
        runs = [_run_of(finding, program) for finding in findings]
        build, subject = _subject(program, runs, build)
        masked = _masked_outputs(program)
    witnesses = [{key: getattr(run, key) for key in ("args", "kwargs", "target", "state", "seed")} for run in runs]
    case = {**subject, "loss_fn": program.loss_fn, "autocast": dict(autocast), "masked": masked, "witnesses": witnesses}
    names_behind(program.loss_fn, "loss_fn")
    names_behind(witnesses, "the class of an argument")
    imports = import_lines(names_behind((case, build), "the model", ", or pass build="), path.parent)

    data, sidecar = _saved(case), path.with_suffix(".pt")
    packed = zlib.compress(data) if len(data) < 8 * _MOST_INLINE else data
    is_inline = len(packed) <= _MOST_INLINE
    if not is_inline:
        if sidecar.exists() and not path.exists():
            raise InputError(f"the test's data would overwrite {sidecar}; choose another name")
        write_atomically(sidecar, data)
    source = "io.BytesIO(zlib.decompress(base64.b64decode(DATA)))" if is_inline else f"HERE / {sidecar.name!r}"
    fixture = [*imports, f"case = torch.load({source}, weights_only={_is_plain(data)})", *_building(build, program)]
    write_atomically(path, _text(fixture, findings, packed if is_inline else None).encode())


def _run_of(finding: Finding, program: Program) -> Program:
    """On copies, since a view would bring the whole of its storage along."""
    witness = finding.witness
    assert witness is not None
    given = {
        "args": witness.args,
        "kwargs": dict(witness.kwargs),
        "target": witness.target,
        "state": dict(witness.state),
    }
    run = replace(program, **given, seed=witness.seed or 0)
    if program.as_cuda and runs_clean(run := replace(run, as_cuda=False)):
        raise InputError(
            f"the witness for {finding.file}:{finding.line} fails only as CUDA would run it, and a written test runs "
            "where the model is; analyse the model on a GPU to write this one"
        )
    if runs_clean(run):
        raise InputError(
            f"the witness for {finding.file}:{finding.line} no longer fails: the model has changed since the analysis, "
            "or the example failed by chance; analyse it again, with confirm=True"
        )
    return run.with_inputs(lambda _, tensor: tensor.detach().clone().requires_grad_(tensor.requires_grad))


def _subject(program: Program, runs: Sequence[Program], build: Builder | None) -> tuple[Builder | None, dict[str, Any]]:
    """What builds the model, if anything does, and what has to be stored of it."""
    pickled = {"model": program.model, "optimizer": program.optimizer}
    if build is not None:
        _check_builder(build, program)
    builder = build or (own_builder(program) if program.optimizer is None else None)
    if builder is None or program.owner is None:
        return None, pickled
    fresh = built(builder)
    weights, modes = differences(program.owner, fresh), {n: m.training for n, m in program.owner.named_modules()}
    fresh.load_state_dict(weights, strict=False)
    for name, module in fresh.named_modules():
        module.training = modes.get(name, module.training)
    model = fresh if program.model is program.owner else getattr(fresh, program.title)
    if not any(runs_clean(replace(run, model=model)) for run in runs):
        return builder, {"weights": weights, "modes": modes, "optimizer": None}
    if build is not None:
        raise InputError("the witness does not fail on the model that build makes, even with the analysed weights")
    return None, pickled


def _check_builder(build: Any, program: Program) -> None:
    if not (inspect.isclass(build) or inspect.isfunction(build)) or not build.__qualname__.isidentifier():
        raise InputError(f"build must be a class or function from the top level of a file, not {build!r}")
    if program.owner is None:
        raise InputError(f"build is for a module, and {program.title} is none")
    if program.optimizer is not None:
        raise InputError("a fault in the update needs the optimizer with its own model, so leave build out")
    try:
        inspect.signature(build).bind()
    except TypeError as error:
        raise InputError(f"build is called with no arguments, and {build.__name__} needs some: {error}") from None


def _masked_outputs(program: Program) -> list[str]:
    """Those that hold -inf on the example, as masked logits do, although the example is sound."""
    outputs = outputs_of(program) or {}
    masked = [name for name, t in outputs.items() if t.is_floating_point() and t.isneginf().any()]
    return masked if masked and not failures_of(program) else []


def _saved(case: Any) -> bytes:
    buffer = io.BytesIO()
    torch.save(case, buffer)
    return buffer.getvalue()


def _is_plain(data: bytes) -> bool:
    """Whether loading it runs no code."""
    return not torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(data))


def _building(build: Builder | None, program: Program) -> list[str]:
    if build is None:
        return []
    return [
        f"seed_all({BUILD_SEED})",
        f"model = importlib.import_module({build.__module__!r}).{build.__qualname__}()",
        'model.load_state_dict(case["weights"], strict=False)',
        "for name, module in model.named_modules():",
        '    module.training = case["modes"].get(name, module.training)',
        f'case["model"] = model{"" if program.model is program.owner else f".{program.title}"}',
    ]


def _text(fixture: list[str], findings: Sequence[Finding], data: bytes | None) -> str:
    helpers: list[Any] = [runtime.seed_all, runtime.tensors_of, runtime.spoiled_by_a_step]
    helpers += [runtime.run_definitions] * any(line.startswith("run_definitions") for line in fixture)
    blocks = [_test(finding, number) for number, finding in enumerate(findings)]
    blocks.append("\n    ".join(["@pytest.fixture\ndef case(monkeypatch):", *fixture, "return case"]))
    blocks += [inspect.getsource(each).rstrip() for each in helpers]
    if data is not None:
        blocks.append("\n".join(['DATA = """', *textwrap.wrap(base64.b64encode(data).decode(), 116), '"""']))
    body = "\n\n\n".join(blocks)
    standard = ("ast", "base64", "contextlib", "importlib", "io", "random", "symtable", "sys", "types", "zlib")
    imports = [f"import {name}" for name in standard if re.search(rf"\b{name}\.", body)]
    imports += ["from pathlib import Path", "from typing import Any", "", "import pytest", "import torch"]
    return "\n".join([_TITLE, "", *imports, "", "HERE = Path(__file__).parent", "", "", body, ""])


def _test(finding: Finding, number: int) -> str:
    assert finding.witness is not None
    about = f"{os.path.basename(finding.file or '')}:{finding.line}: {finding.witness.description}"
    comments = textwrap.wrap(plain(about), 110)
    lines = [*(f"# {line}" for line in comments), f'assert spoiled_by_a_step(case, case["witnesses"][{number}]) == []']
    name = re.sub(r"\W", "_", f"{finding.kind} in {finding.op}", flags=re.ASCII)
    return "\n    ".join([f"def test_{number + 1}_no_{name}(case):", *lines])
