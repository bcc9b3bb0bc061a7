"""Use an installed workbench from an empty folder, with none of its extras.

Run this with the Python of the environment to check. ``.ci/install`` and cibuildwheel do.
"""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

IMPORT = """
import sys
import workbench as wb
assert not {"transformers", "matplotlib", "ray", "vllm"} & set(sys.modules)
import torch
import workbench._native.tree
tree = wb.SumTree(4)
tree.update(torch.arange(4), torch.tensor([1.0, 2.0, 3.0, 4.0]))
assert tree.total == 10
from workbench import course
assert "leave_one_out" in course.exercises()
print(wb.__file__)
"""
REWARD = "def reward(response, answer):\n    return len(response) / 10 + (answer in response)\n"
TRAIN = (
    "train quiz.csv --reward mine.py:reward --steps 2 --prompts 2 --group-size 4 "
    "--max-new-tokens 4 --out run"
)


def check(folder):
    def call(*command):
        done = subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True)
        return done.stdout

    location = Path(call(sys.executable, "-c", IMPORT).strip())
    assert location.resolve().is_relative_to(Path(sys.prefix).resolve()), location
    workbench = shutil.which("workbench", path=sysconfig.get_path("scripts"))
    assert workbench, "The workbench command was not installed."

    call(workbench, "tutorials", "course")
    assert (folder / "course" / "01_grpo_in_ten_minutes.ipynb").exists()

    (folder / "quiz.csv").write_text("Question;Answer\nWhat is 3 + 4?;7\nWho is Bond?;007\n")
    (folder / "mine.py").write_text(REWARD)
    rows = call(workbench, "data", "quiz.csv").splitlines()
    assert [json.loads(row)["answer"] for row in rows] == ["7", "007"]

    call(workbench, *TRAIN.split())
    lines = (folder / "run" / "metrics.jsonl").read_text().splitlines()
    steps = [json.loads(line) for line in lines]
    assert [step["step"] for step in steps] == [1, 2]
    assert all(step["logprob_gap"] < 1e-3 for step in steps), steps
    assert any(step["grad_norm"] for step in steps), steps
    assert (folder / "run" / "model" / "model.safetensors").exists()
    print(f"{location.parent} works.")


if __name__ == "__main__":
    os.environ.pop("PYTHONPATH", None)
    with tempfile.TemporaryDirectory() as temporary:
        check(Path(temporary))
