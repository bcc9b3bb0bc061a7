"""Small envs whose every value can be worked out by hand."""

import torch
from tensordict import TensorDict

import workbench as wb
from workbench.envs.records import objects


class Counter(wb.EnvBase):
    """Counts up in place, pays its action, and ends at `end` (one value a row, if batched)."""

    observation_spec = wb.Composite(observation=wb.Unbounded(1))
    action_spec = wb.Bounded(-1, 1, 1)

    def __init__(self, end=1000):
        self.end = torch.tensor(end).unsqueeze(-1)
        super().__init__(self.end.shape[:-1])
        self.count = torch.zeros(self.end.shape)

    def _reset(self, td):
        self.given = td
        td = TensorDict() if td is None else td
        rows = td.get("_reset", torch.tensor(True))
        self.count.copy_(torch.where(rows, td.get("observation", 0.0), self.count))
        return TensorDict({"observation": self.count}, self.batch_size)

    def _step(self, td):
        self.given = td
        self.count += 1
        done = self.count >= self.end
        return TensorDict(
            {"observation": self.count, "reward": td["action"], "done": done}, self.batch_size
        )


class Rows(wb.EnvBase):
    """Keeps its state in the TensorDict. Row i runs for `lengths[i]` steps, each paying 1."""

    batch_locked = False
    action_spec = wb.Categorical(2)

    def __init__(self, lengths):
        self.lengths = torch.tensor(lengths)

    def _reset(self, td):
        n = len(self.lengths)
        said = objects([f"row {i}" for i in range(n)])
        state = {"observation": torch.zeros(n, 1), "length": self.lengths, "said": said}
        return TensorDict(state, [n])

    def _step(self, td):
        count = td["observation"] + 1
        out = {
            "observation": count,
            "said": objects([text + "." for text in td["said"]]),
            "reward": torch.ones(len(td)),
            "done": count[:, 0] >= td["length"],
        }
        return TensorDict(out, td.batch_size)


class Words(wb.EnvBase):
    """A text observation that grows by a letter a step, for three steps."""

    observation_spec = wb.Composite(text=wb.NonTensor(str))
    action_spec = wb.Categorical(2)

    def _reset(self, td):
        self.text = ""
        return TensorDict({"text": self.text})

    def _step(self, td):
        self.text += "ab"[td["action"]]
        return TensorDict({"text": self.text, "reward": 1.0, "done": len(self.text) == 3})


def constant(value):
    """A policy that always plays `value`, as one float a row."""
    return lambda td: td.set("action", torch.full((*td.batch_size, 1), float(value)))


def flat(tensor):
    return tensor.squeeze(-1).tolist()
