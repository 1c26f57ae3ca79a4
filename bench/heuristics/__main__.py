import argparse
from pathlib import Path

from . import __doc__ as description
from . import conv2d, experts, linear, sweep

if __name__ == "__main__":
    ops = {"linear": linear, "conv2d": conv2d, "experts": experts}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("step", choices=["sweep", "fit"])
    parser.add_argument("op", choices=ops)
    parser.add_argument("times", type=Path, help="the sweep's JSON lines")
    arguments = parser.parse_args()
    op = ops[arguments.op]
    if arguments.step == "sweep":
        sweep.record(op.cases(), op.configs, arguments.times)
    else:
        op.fit(*sweep.read(arguments.times, op.CASE_TYPE))
