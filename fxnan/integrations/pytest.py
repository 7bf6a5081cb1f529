"""`pytest --fxnan` adds one test for each target of `[tool.fxnan]`. Every pytest run imports this, and no torch."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from fxnan.audit.baseline import Baseline
from fxnan.audit.config import find_config
from fxnan.audit.runner import Request, run_all
from fxnan.audit.targets import Target
from fxnan.audit.verdict import result_text
from fxnan.errors import InputError
from fxnan.report.text import plain


class Audits:
    """The plugin."""

    def __init__(self, pytest_config: pytest.Config) -> None:
        try:
            self.config = config = find_config(pytest_config.invocation_params.dir)
            self.baseline = config.baseline and Baseline(config.baseline, config.folder)
        except InputError as error:
            raise pytest.UsageError(f"--fxnan: {error}") from None
        if not config.targets:
            raise pytest.UsageError("--fxnan: list `targets` under [tool.fxnan] in pyproject.toml")

    @pytest.hookimpl(tryfirst=True)  # before -k and -m choose among the tests
    def pytest_collection_modifyitems(self, session: pytest.Session, items: list[pytest.Item]) -> None:
        path = self.config.folder / "pyproject.toml"
        items += session.genitems(_Targets.from_parent(session, path=path, nodeid=path.name, audits=self))


class _Targets(pytest.File):
    def __init__(self, *, audits: Audits, **node: Any) -> None:
        super().__init__(**node)
        self._audits = audits

    def collect(self) -> Iterator[pytest.Item]:
        for target in self._audits.config.targets:
            yield _TargetTest.from_parent(self, name=f"fxnan[{plain(target.name)}]", audits=self._audits, target=target)


class _TargetTest(pytest.Item):
    def __init__(self, *, audits: Audits, target: Target, **node: Any) -> None:
        super().__init__(**node)
        self._audits, self._target = audits, target
        self.add_marker("fxnan")

    def runtest(self) -> None:
        config, baseline = self._audits.config, self._audits.baseline
        request, printed = Request(config.with_defaults(self._target), config.ignore), list[str]()
        (answer,) = run_all([request], 1, lambda _, lines: printed.append(lines))
        self.add_report_section("call", "stdout", "".join(printed))
        result = baseline.applied(answer.result) if baseline else answer.result
        if result.report is None or result.failing(config.fail_on):
            pytest.fail(result_text(result), pytrace=False)
        for line in result.unproved_ops:
            self.warn(pytest.PytestWarning(line))

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, self._target.home.line - 1 if self._target.home else 0, self.name


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--fxnan", action="store_true", help="also audit each target of [tool.fxnan] in pyproject.toml")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "fxnan: the audit of a target of [tool.fxnan]")
    if config.getoption("--fxnan"):
        config.pluginmanager.register(Audits(config))
