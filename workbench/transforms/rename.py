"""Give entries other names."""

from collections.abc import Sequence

from torch import Tensor

from workbench.envs.graph.transform import Transform
from workbench.envs.graph.view import View
from workbench.envs.records import FLAGS, Key, as_keys
from workbench.envs.specs import Composite


class RenameTransform(Transform):
    """Moves each of the env's `old` keys to its `new` one, and back on the way in."""

    def __init__(self, old: Key | Sequence[Key], new: Key | Sequence[Key]) -> None:
        self.old, self.new = as_keys(old), as_keys(new)
        if not len(self.old) == len(self.new) == len(set(self.old)) == len(set(self.new)):
            raise ValueError(f"Give one new key for each old key, with no repeats: {old}, {new}.")
        for key in {*FLAGS, "reward", "action"} & {*self.old, *self.new}:
            raise ValueError(f"Rollouts rely on the key {key!r}, so it cannot be renamed.")
        super().__init__([*self.old, *self.new], [*self.old, *self.new])

    def _move(self, td: View, sources: Sequence[Key], targets: Sequence[Key]) -> None:
        moved = {b: td.entry(a) for a, b in zip(sources, targets, strict=True) if a in td}
        for key in sources:
            del td[key]
        for key, value in moved.items():
            if key in td:
                raise ValueError(f"{key!r} is already there, and would be lost. Choose a free name")
            td[key] = value

    def forward(self, td: View) -> None:
        self._move(td, self.old, self.new)

    def reset(self, td: View, rows: Tensor | None) -> None:
        self.forward(td)

    def step(self, root: View, td: View) -> None:
        for key in self.old:
            if key not in td:
                raise KeyError(f"{key!r} is not there. Is it spelled right, and written earlier?")
        self.forward(td)

    def inverse(self, td: View) -> None:
        self._move(td, self.new, self.old)

    def transform_observation_spec(self, spec: Composite) -> Composite:
        moved = {b: spec[a] for a, b in zip(self.old, self.new, strict=True) if a in spec}
        for key in self.old:
            if key in spec:
                del spec[key]
        return Composite(dict(spec) | moved)
