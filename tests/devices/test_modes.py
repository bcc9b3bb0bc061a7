"""Runs the tests of on_device in each mode, in parts that pytest-xdist can spread."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

FOLDER = Path(__file__).parent / "on_device"
SLOW = ("memory", "notebooks")
PARTS = {name: [FOLDER / f"test_{name}.py"] for name in SLOW}
PARTS["others"] = [FOLDER, *(f"--ignore={FOLDER}/test_{name}.py" for name in SLOW)]
# In a notebook, a T4 takes the same float32 branches as a Mac.
CASES = [(mode, part) for mode in ("cuda", "t4", "mps") for part in PARTS]
CASES.remove(("t4", "notebooks"))


@pytest.mark.parametrize(("mode", "part"), CASES)
def test_on_the_simulated_device(mode, part):
    options = ["-q", "--tb=short", "-p", "no:cacheprovider"]
    command = [sys.executable, "-m", "pytest", *options, *PARTS[part]]
    environment = os.environ | {"WORKBENCH_SIM": mode}
    done = subprocess.run(
        command, env=environment, cwd=FOLDER.parents[2], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
