"""`fxnan audit`, from its parsed flags to its exit code."""

import sys
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from tqdm import tqdm

from fxnan._util.files import check_writable, repository_root, write_atomically
from fxnan.audit.baseline import Baseline
from fxnan.audit.config import OPTIONS, Config, find_config, read_config
from fxnan.audit.diffs import merged_diff
from fxnan.audit.ignores import Ignore, mistyped_comments
from fxnan.audit.runner import Answer, Request, run_all
from fxnan.audit.targets import Target, parse_target
from fxnan.audit.verdict import FORMATS, Audit, result_text
from fxnan.errors import InputError
from fxnan.report.text import counted, plain


def audit(flags: Namespace) -> int:
    """Whatever can be wrong with the flags, the config or the baseline is said before any model is built."""
    config = find_config(Path.cwd()) if flags.config is None else read_config(flags.config)
    targets, level = _targets(flags, config), flags.fail_on or config.fail_on
    baseline = _baseline(flags, config)
    _check_output(flags, config)
    ignores = [*config.ignore, *(Ignore(Path.cwd(), module=each) for each in flags.ignore_module)]
    ignores += [Ignore(Path.cwd(), file=each) for each in flags.ignore_file]

    def tell(count: int, answer: Answer) -> None:
        if len(targets) > 1 and not sys.stderr.isatty():
            _say(f"[{count}/{len(targets)}] {answer.result.target}")

    requests = [Request(each, ignores, flags.diff) for each in targets]
    answers = run_all(requests, flags.jobs or config.jobs, _pass_on, tell)
    results, stale = [each.result for each in answers], []
    if baseline is not None:
        if flags.update_baseline:
            count = baseline.update(results, level, is_whole=not flags.targets)
            _say(f"fxnan: the baseline now holds {counted(count, 'finding')}")
        stale = baseline.stale(results, is_whole=not flags.targets)
        results = [baseline.applied(each) for each in results]
    for notice in mistyped_comments(problem for result in results for problem in result.problems):
        _say(f"fxnan: {notice}")
    verdict = Audit(results, stale, level, repository_root(config.folder) or config.folder)
    _deliver(verdict, answers, flags)
    return verdict.status


def _targets(flags: Namespace, config: Config) -> list[Target]:
    """A target that the config has keeps its settings when it is named."""
    known = {each.name: each for each in config.targets}
    named = (known.get(text) or parse_target(text, Path.cwd(), config.folder) for text in flags.targets)
    if not (chosen := {each.name: known.get(each.name, each) for each in named} or known):
        raise InputError(
            "nothing to audit: name a target, as in `fxnan audit models.py:build`, "
            "or list `targets` under [tool.fxnan] in pyproject.toml"
        )
    options = {key: getattr(flags, key) for key in OPTIONS}
    targets = [
        config.with_defaults(each).overridden(dict(flags.input), dict(flags.range), **options)
        for each in chosen.values()
    ]
    if flags.arguments:
        if not all(each.is_script for each in targets):
            raise InputError("what follows -- goes to a script, as in `fxnan audit train.py -- --epochs 1`")
        targets = [replace(each, arguments=tuple(flags.arguments)) for each in targets]
    if flags.budget is not None and not any(each.options.get("confirm") for each in targets):
        raise InputError("--budget is the time for the search, so it needs --confirm")
    return targets


def _baseline(flags: Namespace, config: Config) -> Baseline | None:
    if (path := flags.baseline or config.baseline) is None:
        if flags.update_baseline:
            raise InputError("--update-baseline needs a file: pass --baseline, or set `baseline` in [tool.fxnan]")
        return None
    if flags.update_baseline:
        check_writable(path)
    return Baseline(path, config.folder, may_be_new=flags.update_baseline)


def _check_output(flags: Namespace, config: Config) -> None:
    if flags.output is not None:
        check_writable(flags.output)
        if (baseline := flags.baseline or config.baseline) and flags.output.resolve() == baseline.resolve():
            raise InputError(f"--output would overwrite the baseline, {baseline}")
        if flags.output.suffix in (".py", ".toml"):
            raise InputError(f"--output takes the file for the report, and {flags.output} is a source file")
    elif flags.diff and flags.format not in (None, "text"):
        raise InputError(f"--diff takes the standard output, so --format {flags.format} needs --output")


def _deliver(verdict: Audit, answers: list[Answer], flags: Namespace) -> None:
    """The standard output holds one thing: the diff, or else the report, which is text if --output is given."""
    suffix = "" if flags.output is None else flags.output.suffix.lower().removeprefix(".")
    chosen = flags.format or (suffix if suffix in FORMATS else "text")
    if flags.diff:
        diff, waiting, folder = merged_diff(edit for answer in answers for edit in answer.edits)
        sys.stdout.buffer.write(diff.encode())
        print(FORMATS["text"](verdict), end="", file=sys.stderr)
        if folder:
            _say(f"fxnan: the diff reaches outside this folder, so apply it with `patch -p0 -d {folder}`")
        if waiting or not diff:
            _say(f"fxnan: run again for {counted(waiting, 'more edit')}" if diff else "fxnan: there is no checked edit")
    elif flags.output is not None or chosen == "text":
        print(FORMATS["text"](verdict), end="")
    else:
        sys.stdout.buffer.write(FORMATS[chosen](verdict).encode())
        broken = [result_text(each) for each in verdict.results if each.report is None]
        print(*broken, verdict.summary, sep="\n", file=sys.stderr)
    if flags.output is not None:
        write_atomically(flags.output, FORMATS[chosen](verdict).encode())


def _pass_on(target: Target, printed: str) -> None:
    tqdm.write("\n".join(plain(f"{target.name}| {line}") for line in printed.splitlines()), file=sys.stderr)


def _say(line: str) -> None:
    tqdm.write(plain(line), file=sys.stderr)
