"""A run that takes no time, and ways to look at its folder."""

import json
from functools import cache

import torch

import workbench as wb


class Walk:
    """Adds up random numbers, so that a lost or repeated step shows in every later one."""

    def __init__(self):
        self.total = torch.zeros(())

    def update(self, batch):
        self.total = self.total + batch
        return {"total": self.total}

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]

    def save(self, folder):
        for name in ("a.json", "b.json"):  # Like the shards of a model, they must go together.
            (folder / name).write_text(json.dumps(float(self.total)))


def walk(out, **options):
    torch.manual_seed(0)
    algorithm = Walk()
    own = dict(save_model=algorithm.save, evaluate=lambda: {"score": float(algorithm.total)})
    return wb.Loop(lambda step: torch.randn(()), algorithm, out, **own | options)


@cache
def totals():
    """The total after each step of a run that never stopped."""
    with torch.random.fork_rng():
        return {row["step"]: row["total"] for row in walk(None).train(400, False).metrics}


def total_in(model):
    (total,) = {json.loads((model / name).read_text()) for name in ("a.json", "b.json")}
    return total


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
