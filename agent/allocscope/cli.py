"""The command line. Each command is a module with `add_arguments(parser)` and `main(args) -> int`."""

import argparse
import errno
import importlib
import os
import sys
from functools import partial
from typing import NoReturn

from allocscope import __version__
from allocscope.errors import UserError

COMMANDS = {
    "run": ("allocscope.commands.run", "measure this host and serve /metrics"),
    "check": ("allocscope.commands.check", "show what this host allows and lacks"),
    "top": ("allocscope.commands.top", "show a live table of who causes which load"),
    "diagnose": ("allocscope.commands.diagnose", "say what is wrong, who does it, and what helps"),
    "snapshot": ("allocscope.commands.snapshot", "save a window of history as one file, for a bug report"),
    "explain": ("allocscope.commands.explain", "show which code in a process or allocation causes the load"),
    "report": ("allocscope.commands.report", "advise each task's cpu and memory, from what it has used"),
}
_WRITE_ERRORS = (errno.EPIPE, errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(message, f"see '{self.prog} --help'")


def parse(argv: list[str]) -> argparse.Namespace:
    # To learn the terminal's width argparse imports shutil, which would cost the agent half a megabyte.
    layout = partial(argparse.HelpFormatter, width=78 if argv[:1] == ["run"] else None)
    parser = Parser(
        formatter_class=layout,
        prog="allocscope",
        description="Names the executor, allocation and job behind the load on a Nomad client host.",
    )
    parser.add_argument("--version", action="version", version=f"allocscope {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, (module_name, summary) in COMMANDS.items():
        command = commands.add_parser(
            name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.", formatter_class=layout
        )
        # Importing only the chosen command keeps the others' libraries out of the agent's memory.
        if argv[:1] == [name]:
            module = importlib.import_module(module_name)
            module.add_arguments(command)
            command.set_defaults(main=module.main)
    return parser.parse_args(argv)


def main() -> int:
    try:
        try:
            args = parse(sys.argv[1:])
            status: int = args.main(args)
        finally:
            sys.stdout.flush()
    except UserError as error:
        print(f"allocscope: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except OSError as error:
        if error.errno not in _WRITE_ERRORS:
            raise
        # Python flushes stdout again at exit, and would report the same error.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if error.errno == errno.EPIPE:
            return 141
        print(f"allocscope: cannot write {error.filename or 'the output'}: {error.strerror}", file=sys.stderr)
        return 2
    return status
