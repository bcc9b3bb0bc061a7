"""scripts/set-up, with stand-ins for Python that note how they are called."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / "scripts" / "set-up"
OLD = "#!/bin/sh\nexit 1\n"
NEW = """#!/bin/sh
echo "$*" >>calls
if [ "$2" = venv ]; then mkdir -p .venv/bin && cp "$0" .venv/bin/python; fi
"""


@pytest.fixture
def set_up(tmp_path):
    def run(programs, *extras):
        for name, text in {"scripts/set-up": SCRIPT.read_text(), **programs}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
            (tmp_path / name).chmod(0o755)
        for tool in ("bash", "cp", "dirname", "mkdir"):
            os.symlink(shutil.which(tool), tmp_path / "bin" / tool)
        command, path = [tmp_path / "scripts/set-up", *extras], {"PATH": str(tmp_path / "bin")}
        return subprocess.run(command, env=path, capture_output=True, text=True)

    return run


def test_with_only_an_old_python_it_says_how_to_get_one_and_leaves_nothing(set_up, tmp_path):
    done = set_up({"bin/python3": OLD})
    assert done.returncode == 1 and "brew install python" in done.stderr
    assert not (tmp_path / ".venv").exists()


@pytest.mark.parametrize(("extras", "target"), [((), "."), (("lab,gym",), ".[lab,gym]")])
def test_it_finds_a_newer_python_and_mends_a_broken_venv(set_up, tmp_path, extras, target):
    done = set_up({"bin/python3": OLD, "bin/python3.12": NEW, ".venv/bin/python": OLD}, *extras)
    assert done.returncode == 0, done.stderr
    calls = (tmp_path / "calls").read_text().splitlines()
    assert "-m venv --clear .venv" in calls
    assert calls[-1] == f"-m pip install -c constraints.txt -e {target}"
