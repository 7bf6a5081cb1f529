"""`pytest --fxnan`. It stands outside the package so that other runs of pytest do not import torch."""

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--fxnan", action="store_true", help="also audit each target of [tool.fxnan] in pyproject.toml")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "fxnan: the audit of a target of [tool.fxnan]")
    if config.getoption("--fxnan"):
        from fxnan.integrations.pytest import Audits

        config.pluginmanager.register(Audits(config))
