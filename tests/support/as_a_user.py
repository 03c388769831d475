"""Runs Python commands and the manual's examples as a user would."""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def python(*arguments, cwd=ROOT, status=0, **variables):
    command, environment = [sys.executable, *arguments], os.environ | variables
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == status, result.stdout[-4000:] + result.stderr[-4000:]
    return result


def run_examples(page, fence="python"):
    """Returns the names that they define. Those fenced as `py` need TensorRT."""
    names = {}
    for example in re.findall(rf"```{fence}\n(.*?)```", page.read_text(), re.DOTALL):
        exec(compile(example, page.name, "exec"), names)
    return names
