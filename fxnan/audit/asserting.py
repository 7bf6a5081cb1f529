"""`assert_safe`: an audit of one model, inside a test."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fxnan.analysis.pipeline import analyze
from fxnan.audit.config import find_config, read_level
from fxnan.audit.ignores import mistyped_comments, with_ignores
from fxnan.errors import InputError
from fxnan.findings import Severity
from fxnan.report.report import Report
from fxnan.report.results import Result


def assert_safe(
    model: Callable[..., Any], example_input: Any, *, fail_on: Severity = "warning", **options: Any
) -> Report:
    """Analyse the model, and raise an `AssertionError` whose message is the report if it has findings.

    `# fxnan: ignore` comments count, and so does `ignore` in the `[tool.fxnan]` nearest to the working directory.

    Args:
        model: As for `analyze`.
        example_input: As for `analyze`.
        fail_on: The least severity that fails. An op without a rule counts as a warning, and gives one if it passes.
        **options: The other arguments of `analyze`.

    Returns:
        The whole report, with whatever was ignored.
    """
    __tracebackhide__ = True
    try:
        level = read_level(fail_on)
    except InputError as error:
        raise InputError(f"fail_on: {error}") from None
    ignores = find_config(Path.cwd()).ignore
    report = analyze(model, example_input, **options)
    result = with_ignores(Result("", report), ignores)
    if result.failing(level):
        raise AssertionError("\n\n".join([result.text(), *mistyped_comments(result.problems)]))
    for line in result.unproved_ops:
        warnings.warn(line, stacklevel=2)
    return report
