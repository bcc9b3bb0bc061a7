import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.mark.parametrize("mode", ["cuda", "t4", "mps"])
def test_on_the_simulated_device(mode):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", HERE / "on_device"]
    environment = os.environ | {"WORKBENCH_SIM": mode}
    done = subprocess.run(
        command, env=environment, cwd=HERE.parents[1], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
