"""Build and analyse one target. This runs in a process of its own."""

import contextlib
import os
import pickle
import sys
import traceback
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NoReturn

import torch

from fxnan.analysis.pipeline import WithModel, analyse_program, analyze
from fxnan.audit.diffs import plain_edit
from fxnan.audit.factories import arguments_from, definition_of, factory_of
from fxnan.audit.hubs import Arguments, from_hub
from fxnan.audit.ignores import with_ignores
from fxnan.audit.replay import replay_script
from fxnan.audit.runner import Answer, Request, end_with_the_audit
from fxnan.audit.scratch import writing_to
from fxnan.audit.scripts import audit_script
from fxnan.audit.targets import HUBS, Target
from fxnan.errors import FxnanError
from fxnan.findings import SEVERITIES, Finding, Frame
from fxnan.graph.cuda import built_as_for_cuda
from fxnan.graph.nested import named_tensors
from fxnan.graph.program import Program
from fxnan.graph.sites import ON_BEHALF_OF, is_plumbing
from fxnan.ranges.inputs import InputRange
from fxnan.report.regression.runtime import seed_all
from fxnan.report.report import Report
from fxnan.report.results import Result
from fxnan.report.text import where


def answer(request: Request, deliver: Callable[[Answer], NoReturn]) -> NoReturn:
    """A script is still running when its answer is delivered, so that none of its `finally` blocks has run."""
    target, home = request.target, request.target.home

    def fail(error: BaseException) -> NoReturn:
        deliver(Answer(Result(target.name, error=_explained(error), home=home)))

    def conclude(analyse: Callable[[], list[Report]]) -> NoReturn:
        try:
            result = _answer_from(analyse(), request, home)
        except (Exception, SystemExit) as error:
            fail(error)
        deliver(result)

    def build_and_analyse() -> list[Report]:
        nonlocal home
        seed_all(target.options.get("seed", 0))
        lacks_cuda = target.options.get("device") == "cuda" and not torch.cuda.is_available()
        with built_as_for_cuda() if lacks_cuda else contextlib.nullcontext():
            if target.is_script:
                home = home or Frame(target.source, 1, "")
                audit_script(target, partial(_analysed_step, target), conclude)
            elif target.source in HUBS:
                arguments, definition = from_hub(target), None
            else:
                factory = factory_of(target)
                home = (definition := definition_of(factory)) or home
                arguments = arguments_from(factory(), target)
        return [_analysed(arguments, target, definition)]

    if request.capture is not None:
        try:
            ended = partial(Answer, Result(target.name))
            replay_script(
                request, request.capture, lambda fault, remark: deliver(ended(fault=fault, remark=remark)), fail
            )
        except (Exception, SystemExit) as error:
            fail(error)
    conclude(build_and_analyse)


def _answer_from(reports: list[Report], request: Request, home: Frame | None) -> Answer:
    report = reports[0] if len(reports) == 1 else _joined(reports)
    result = with_ignores(Result(request.target.name, _without_model(report), home=home), request.ignores)
    silenced = [problem for problem in result.silenced if isinstance(problem, Finding)]
    models = [part._follow_up for part in reports if request.wants_edits and isinstance(part._follow_up, WithModel)]
    return Answer(result, [plain_edit(edit) for model in models for edit in model.mending(silenced).accepted])


def _joined(reports: list[Report]) -> Report:
    """Make one report of the steps of several optimizers. A line that they share keeps its gravest finding."""
    findings: dict[object, Finding] = {}
    every = (finding for report in reports for finding in report.findings)
    for finding in sorted(every, key=lambda finding: SEVERITIES.index(finding.severity)):
        findings.setdefault((finding.file, finding.line, finding.kind, finding.phase, finding.op), finding)
    return Report(
        findings=list(findings.values()),
        assumptions=list(dict.fromkeys(line for report in reports for line in report.assumptions)),
        unchecked=list(dict.fromkeys(place for report in reports for place in report.unchecked)),
        subject="; ".join(dict.fromkeys(report.subject for report in reports)),
        _bands=reports[0]._bands,
    )


def _analysed_step(target: Target, program: Program, inputs: Mapping[str, InputRange]) -> Report:
    options = {key: value for key, value in target.options.items() if key not in ("autocast", "wait")}
    options |= {
        "confirm": options.get("confirm") or None,
        "budget": (options.get("confirm") and options.get("budget")) or None,
    }
    return analyse_program(program, inputs, **options)


def _analysed(arguments: Arguments, target: Target, definition: Frame | None) -> Report:
    options = {key: value for key, value in target.options.items() if key != "wait"}
    precision = options.pop("autocast", "off")
    if options.get("confirm") is False:  # here it says "no search", and to `analyze` it would say "no probes"
        options["confirm"] = None
    arguments = arguments | options
    if not arguments.get("confirm"):
        arguments.pop("budget", None)
    with contextlib.ExitStack() as stack:
        stack.callback(ON_BEHALF_OF.reset, ON_BEHALF_OF.set((definition,) if definition else ()))
        if precision != "off":
            devices = {each.device.type for each in named_tensors(arguments["example_input"]).values()}
            stack.enter_context(torch.autocast(min(devices - {"cpu"}, default="cpu"), getattr(torch, precision)))
        return analyze(**arguments)


def _without_model(report: Report) -> Report:
    """The witnesses lose their arguments, whose classes only this process has imported."""
    findings = [
        replace(each, witness=each.witness and replace(each.witness, args=(), kwargs={}, target=None, state={}))
        for each in report.findings
    ]
    return replace(report, findings=findings, _follow_up=None)


def _explained(error: BaseException) -> str:
    """The error, and the last line of the user's on its way."""
    words = str(error) if isinstance(error, FxnanError) else "".join(traceback.format_exception_only(error)).strip()
    frames = [
        Frame(f.filename, f.lineno or 0, f.name) for f in traceback.extract_tb((error.__cause__ or error).__traceback__)
    ]
    own = [frame for frame in frames if not (frame.in_library or is_plumbing(frame.file))]
    return words + "".join(f"\n  {where(frame)}\n    {frame.source}" for frame in own[-1:])


def serve(path: Path) -> None:
    """Replace the request in the file with its answer, and end at once, whatever the user's code is doing."""
    end_with_the_audit(path.parent)
    mailbox = path.open("r+b")

    def deliver(result: Answer) -> NoReturn:
        mailbox.seek(0)
        pickle.dump(result, mailbox)
        for stream in (mailbox, sys.__stdout__, sys.__stderr__):
            if stream is not None and not stream.closed:
                stream.flush()
        os._exit(0)

    with writing_to(path.parent):
        answer(pickle.load(mailbox), deliver)
