"""Reports as HTML with no script and nothing to fetch. The template escapes every value."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import jinja2

from fxnan.findings import SEVERITIES, Frame
from fxnan.kinds.kind import KINDS
from fxnan.report import plot, text, timeline
from fxnan.report.results import Result


def to_html(results: Sequence[Result], stale: Sequence[str] = (), *, is_fragment: bool = False) -> str:
    """A fragment is for a notebook. Its styles apply to nothing outside it."""
    return render("report.html", is_fragment=is_fragment, results=results, stale=stale)


def render(name: str, *, is_fragment: bool, **values: Any) -> str:
    return _templates().get_template(name if is_fragment else "page.html").render(body=name, **values)


@cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("fxnan.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_printable,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.globals |= {
        "kinds": KINDS,
        "plot": plot,
        "text": text,
        "timeline": timeline,
        "pieces": _pieces,
        "worst": _worst,
    }
    return environment


def _printable(value: Any) -> Any:
    """What a macro gives is a subclass of `str`, and is markup already."""
    return "\n".join(map(text.plain, value.split("\n"))) if type(value) is str else value


def _pieces(frame: Frame) -> tuple[str, str, str]:
    """The line before, in and after the expression."""
    start, end = frame.columns or (0, 0)
    return frame.text[:start].lstrip(), frame.text[start:end], frame.text[end:] if end else frame.source


def _worst(result: Result) -> str:
    found = {each.severity for each in result.problems}
    return "error" if result.report is None else next((each for each in SEVERITIES if each in found), "clean")
