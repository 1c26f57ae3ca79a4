"""`python -m cute_kernels`."""

import argparse
import sys
from collections.abc import Sequence

from ..workloads.base import WrongResultError
from . import demo, info, tune


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog=f"python -m {__name__.removesuffix('.cli')}")
    commands = parser.add_subparsers(required=True, dest="command")
    for name, module in (("demo", demo), ("info", info), ("tune", tune)):
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.set_defaults(run=module.run)
    tune.add_arguments(commands.choices["tune"])
    arguments = parser.parse_args(argv)
    try:
        arguments.run(arguments)
    except (ValueError, OSError, WrongResultError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0
