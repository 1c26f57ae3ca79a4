import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def start(*arguments, cwd=ROOT, **variables):
    """Python in a new process. A variable of None is unset."""
    env = {name: str(value) for name, value in {**os.environ, **variables}.items() if value is not None}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, *arguments], cwd=cwd, env=env, text=True, **pipes)


def output(process):
    try:
        stdout, stderr = process.communicate(timeout=300)
    finally:
        process.terminate()
    assert process.returncode == 0, stderr
    return stdout.strip()
