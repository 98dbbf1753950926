"""The `dali-mix` command.

Each subcommand is a module here, with `add_arguments(parser)` and `run(arguments)`, which returns
the exit status. Its docstring is its `--help` text, in Markdown, and goes into the API reference.
"""

import argparse
import importlib
import signal
import sys
from collections.abc import Sequence

COMMANDS = ("demo", "preview", "check", "index", "cache", "doctor", "search")
_USERS_MISTAKES = (ValueError, OSError, ImportError, RuntimeError)
_DESCRIPTION = """\
Try, check and tune dali_mix. `python -m dali_mix` is the same command.

The exit status is 0 on success, 1 for an error or a problem found, 2 for wrong usage and 130
after Ctrl-C. An error prints only its cause; add `--traceback` to see where it arose.
"""


def build_parser(commands: Sequence[str] = COMMANDS) -> argparse.ArgumentParser:
    layout = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser("dali-mix", description=_DESCRIPTION, formatter_class=layout)
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name in commands:
        module = importlib.import_module(f"{__name__}.{name}")
        text = module.__doc__ or ""
        subparser = subparsers.add_parser(
            name, help=text.partition("\n")[0], description=text, formatter_class=layout
        )
        module.add_arguments(subparser)
        subparser.add_argument("--traceback", action="store_true", help="show where errors arise")
        subparser.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    show_traceback, reword = False, str
    try:
        # Only the chosen command is imported, so `doctor` runs where the others cannot.
        parser = build_parser([name for name in COMMANDS if name in argv[:1]] or COMMANDS)
        arguments = parser.parse_args(argv or ["--help"])
        show_traceback = arguments.traceback
        reword = getattr(arguments, "reword", str)
        return arguments.run(arguments)
    except KeyboardInterrupt:
        print("\ndali-mix: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    except _USERS_MISTAKES as error:
        if show_traceback:
            raise
        print(f"dali-mix: {reword(str(error))}", file=sys.stderr)
        return 1
