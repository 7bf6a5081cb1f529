"""The command line."""

import argparse
import io
import re
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from tabulate import tabulate

from fxnan._util.release import version
from fxnan.audit.config import OPTIONS, Reader, one_of, read_jobs, read_level
from fxnan.audit.ignores import kind_named
from fxnan.audit.targets import WAIT, parse_input, parse_range
from fxnan.audit.verdict import BROKEN, CLEAN, FORMATS
from fxnan.cli import startup
from fxnan.cli.audit import audit
from fxnan.cli.replay import replay
from fxnan.cli.run import ScriptRun
from fxnan.cli.session import FAULT
from fxnan.errors import InputError
from fxnan.kinds.kind import KINDS
from fxnan.report.run import check_output
from fxnan.report.text import plain

Result = TypeVar("Result")
_INTERRUPTED = 130
_RUN = """Run a training script as Python would, and tell why it makes Inf or NaN.

Everything after SCRIPT goes to the script, which may be torchrun or accelerate.
The Python processes that it starts are followed too. Where you cannot change the
command, set FXNAN_RUN to 1 or to these options.

Exit code: 1 if a fault stopped the run, and otherwise the script's own."""
_AUDIT = """Prove which ops of a model can make Inf or NaN.

A target is a script, which runs with the arguments that follow -- to its first
training step or, if it only infers, its first model call. Or it is
package.module:factory or path/file.py:factory, where the factory returns
(model, example_input) or a dict of the arguments of fxnan.analyze. Or it is
hf:NAME, timm:NAME or torchvision:NAME. With none, the targets are those of
[tool.fxnan] in pyproject.toml.

Exit code: 0 clean, 1 findings at or above --fail-on, 2 could not analyse."""


def main(arguments: Sequence[str] | None = None) -> int:
    startup.is_wanted = False
    flags = _parsed(sys.argv[1:] if arguments is None else list(arguments))
    if flags.command == "run" and flags.replay is not None:
        return _safely(lambda: replay(flags))
    if flags.command == "run":
        script = _safely(lambda: ScriptRun(flags))
        return script if isinstance(script, int) else script()
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    if flags.command == "explain":
        return _safely(lambda: _explain(flags.kind))
    return _safely(lambda: audit(flags) if flags.command == "audit" else _inspect(flags))


def _inspect(flags: argparse.Namespace) -> int:
    output = None if flags.output is None else check_output(flags.output)
    from fxnan.inspection.judging import inspect

    print((found := inspect(flags.paths)).to_text())
    if output is not None:
        found.write(output)
    if len(found.with_state("unreadable")) == len(found.checkpoints):
        return BROKEN
    return CLEAN if len(found.with_state("healthy")) == len(found.checkpoints) else FAULT


def _safely(work: Callable[[], Result]) -> Result | int:
    try:
        return work()
    except (InputError, OSError) as error:
        print(plain(f"fxnan: error: {error}"), file=sys.stderr)
    except KeyboardInterrupt:
        return _INTERRUPTED
    except Exception:  # Python's own exit code would be 1, which says "findings"
        traceback.print_exc()
    return BROKEN


def _explain(word: str | None) -> int:
    if word is None:
        print(tabulate([(kind.name, kind.title) for kind in KINDS.values()], tablefmt="plain"))
        return CLEAN
    kind = KINDS[kind_named(word)]
    print(f"{kind.name}: {kind.title}\n\nexample: {kind.example[0]}")
    print(f"fix:     {kind.general_fix}\nfixed:   {kind.example[1]}")
    print(f"\nTo accept it on one line, end the line with:  # fxnan: ignore[{kind.name}]")
    return CLEAN


def _parsed(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="fxnan", description="Find the line that makes a PyTorch model go NaN.")
    parser.add_argument("--version", action="version", version=f"fxnan {version()}")
    commands = parser.add_subparsers(dest="command", required=True)
    running = commands.add_parser(
        "run",
        help="run a training script, and diagnose its Inf or NaN",
        usage="fxnan run [options] (SCRIPT | -m MODULE) [ARGUMENT ...]",
        description=_RUN,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    running.add_argument("script", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    running.add_argument("-m", dest="module", action="store_true", help="run a module, as python -m does")
    _add_run_flags(running)
    running.add_argument("--replay", metavar="CAPTURE", help="run only the captured step, and change no file")
    inspecting = commands.add_parser(
        "inspect",
        help="find the last healthy checkpoint",
        description="Read checkpoints in the order of their steps, and run no code from them. "
        "Exit code: 0 all are healthy, 1 one is spoiled or unreadable, 2 none could be read.",
        allow_abbrev=False,
    )
    inspecting.add_argument("paths", nargs="+", metavar="PATH", help="a checkpoint, or a folder of them")
    inspecting.add_argument("--output", metavar="FILE", help="write the report there, as .json or .html")
    auditing = commands.add_parser(
        "audit",
        help="analyse models, and fail on findings",
        usage="fxnan audit [TARGET ...] [options] [-- ARGUMENT ...]",
        description=_AUDIT,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    _add_audit_flags(auditing)
    explaining = commands.add_parser("explain", help="describe a kind of finding, or list the kinds")
    explaining.add_argument("kind", nargs="?", metavar="KIND")
    if arguments[:1] == ["audit"]:  # a subcommand cannot otherwise have flags between its targets
        end = arguments.index("--") if "--" in arguments else len(arguments)
        if not any(each.lower().endswith(".py") for each in arguments[:end]) and all(
            ":" in each for each in arguments[end + 1 :]
        ):
            end = len(arguments)  # the -- only ends the flags, before targets
        given = argparse.Namespace(command="audit", arguments=arguments[end + 1 :])
        return auditing.parse_intermixed_args(arguments[1:end], given)
    flags = parser.parse_args(arguments)
    if flags.command == "run":
        if not (command := flags.script[flags.script[:1] == ["--"] :]):
            running.error("name the script to run")
        flags.script, *flags.arguments = command
    return flags


def run_options(arguments: Sequence[str]) -> argparse.Namespace:
    """Read the options of `fxnan run` as `FXNAN_RUN` gives them."""
    parser = argparse.ArgumentParser(prog="FXNAN_RUN", allow_abbrev=False, add_help=False)
    _add_run_flags(parser)
    return parser.parse_args(arguments)


def _add_run_flags(parser: argparse.ArgumentParser) -> None:
    actions = _argument(one_of("raise", "skip", "rewind", "warn"))
    parser.add_argument(
        "--on-fault", metavar="ACTION", type=actions, default="raise", help="raise (the default), skip, rewind or warn"
    )
    words = "how many steps in a row may be skipped (default: 20)"
    parser.add_argument("--max-skips", metavar="N", type=_argument(read_jobs), default=20, help=words)
    words = "how often the run may be rewound (default: 10)"
    parser.add_argument("--max-rewinds", metavar="N", type=_argument(read_jobs), default=10, help=words)
    words = "host memory for snapshots, as 0, 500M or 8G (default: a quarter of what is free)"
    parser.add_argument("--max-snapshot-bytes", metavar="SIZE", type=_argument(_size), help=words)
    parser.add_argument("--snapshot-dir", metavar="FOLDER", help="keep there the snapshots that do not fit in memory")
    parser.add_argument("--capture-dir", metavar="FOLDER", help="keep each fault there, with its batch and weights")
    parser.add_argument("--output", metavar="FILE", help="write the report there, as .json or .html")


def _add_audit_flags(parser: argparse.ArgumentParser) -> None:
    def flag(name: str, metavar: str, reader: Reader, words: str, **more: Any) -> None:
        group.add_argument(name, metavar=metavar, type=_argument(reader), help=words, **more)

    repeated: dict[str, Any] = {"action": "append", "default": []}
    parser.add_argument("targets", nargs="*", metavar="TARGET")
    group = parser.add_argument_group("what to analyse")
    flag("--config", "FILE", Path, "a TOML file with [tool.fxnan], in place of the nearest pyproject.toml")
    flag("--input", "NAME=SHAPE", _named(parse_input), "as x=2x3x224x224 or ids=2x16:int64", **repeated)
    flag("--range", "NAME=RANGE", _named(parse_range), "as x=0:1, 'mask=Mask()' or 'ids=TokenIds(30522)'", **repeated)
    flag("--weights", "WHICH", OPTIONS["weights"], "reachable (the default), or current")
    flag("--autocast", "DTYPE", OPTIONS["autocast"], "float16, bfloat16 or off")
    flag("--device", "DEVICE", OPTIONS["device"], "cuda analyses what CUDA would run, on any machine")
    group.add_argument("--confirm", action=argparse.BooleanOptionalAction, help="search for failing inputs")
    flag("--budget", "SECONDS", OPTIONS["budget"], "for each target's search")
    flag("--wait", "SECONDS", OPTIONS["wait"], f"for a script's first step (default: {WAIT})")
    flag("--seed", "N", OPTIONS["seed"], "of the factory and the search (default: 0)")
    flag("--jobs", "N", read_jobs, "how many targets run at once (default: 1)")
    group = parser.add_argument_group("what fails")
    flag("--fail-on", "LEVEL", read_level, "error, warning (the default) or note")
    flag("--baseline", "FILE", Path, "findings that are known, and do not fail")
    group.add_argument("--update-baseline", action="store_true", help="write today's findings to the baseline")
    flag("--ignore-module", "GLOB", str, "as backbone or 'layers.*.attn'", **repeated)
    flag("--ignore-file", "GLOB", str, "as vendor or 'transformers/*'", **repeated)
    group = parser.add_argument_group("what to print")
    flag("--format", "FORMAT", one_of(*FORMATS), f"{', '.join(FORMATS)} (default: by the suffix of --output, or text)")
    flag("--output", "FILE", Path, "write the report there, and print it as text")
    group.add_argument("--diff", action="store_true", help="print the checked fixes, for patch -p0")


def _size(text: str) -> int:
    if (match := re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([kmgt])i?)?b?", text.strip().lower())) is None:
        raise InputError(f"{text!r} is no size; write it as 0, 500M or 8G")
    return int(float(match[1]) * 1024 ** " kmgt".index(match[2] or " "))


def _named(reader: Reader) -> Reader:
    def read(text: str) -> tuple[str, Any]:
        name, sign, value = text.partition("=")
        if not (name.strip() and sign):
            raise InputError(f"{text!r} must start with the input's name, as in x={text.lstrip('=')}")
        return name.strip(), reader(value)

    return read


def _argument(reader: Reader) -> Reader:
    def read(text: str) -> Any:
        try:
            return reader(text)
        except InputError as error:
            raise argparse.ArgumentTypeError(plain(str(error))) from None

    return read
