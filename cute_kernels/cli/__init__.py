"""`python -m cute_kernels`."""

import argparse
import sys
from collections.abc import Sequence

from ..runtime.bundle import BundleError
from ..workloads.base import WrongResultError
from . import ahead, demo, info, tune


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog=f"python -m {__name__.removesuffix('.cli')}")
    commands = parser.add_subparsers(required=True, dest="command")
    for name, run, add_arguments in (
        ("demo", demo.run, None),
        ("info", info.run, None),
        ("tune", tune.run, tune.add_arguments),
        ("precompile", ahead.precompile, ahead.add_precompile_arguments),
        ("bundle", ahead.bundle, ahead.add_bundle_arguments),
    ):
        command = commands.add_parser(name, help=run.__doc__, description=run.__doc__)
        command.set_defaults(run=run)
        if add_arguments is not None:
            add_arguments(command)
    arguments = parser.parse_args(argv)
    try:
        arguments.run(arguments)
    except (ValueError, OSError, BundleError, WrongResultError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0
