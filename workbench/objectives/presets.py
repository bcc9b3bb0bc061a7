"""The members of the GRPO family, each a choice of three plain functions."""

from dataclasses import dataclass, fields
from functools import partial
from typing import Any

from torch import Tensor

from workbench._base.arguments import as_count
from workbench.objectives.advantages import Advantage, leave_one_out, mean_only, z_score
from workbench.objectives.aggregations import Aggregation, by_constant, by_sequence, by_token
from workbench.objectives.surrogates import Surrogate, cispo, clip, reinforce, sequence_clip


@dataclass(frozen=True)
class Objective:
    """What a policy is trained to do. The defaults are GRPO as in its paper.

    Attributes:
        advantage: Rewards ``[groups, size]`` to advantages; see ``wb.advantages``.
        surrogate: The loss of each token; see ``wb.surrogates``.
        aggregation: The weight of each token; see ``wb.aggregations``.
        resample: Dynamic sampling: how many more batches may be drawn in a step, to replace
            groups whose rewards have no spread.
        overlong: Overlong shaping: the last share of ``max_new_tokens``, over which a penalty
            grows from 0 to 1.
    """

    advantage: Advantage = z_score
    surrogate: Surrogate = clip
    aggregation: Aggregation = by_sequence
    resample: int = 0
    overlong: float = 0.0

    def __post_init__(self) -> None:
        for name in ("advantage", "surrogate", "aggregation"):
            if not callable(choice := getattr(self, name)):
                raise TypeError(
                    f"{name} must be a function, such as in wb.{name}s, not {choice!r}."
                )
        object.__setattr__(self, "resample", as_count(self.resample, "resample", least=0))
        if not 0 <= self.overlong <= 1:
            raise ValueError(f"overlong must be from 0 to 1, not {self.overlong}.")

    @staticmethod
    def preset(name: str, max_new_tokens: int = 1) -> "Objective":
        """``grpo``, ``dr_grpo``, ``dapo``, ``gspo``, ``cispo`` or ``rloo``.

        Dr. GRPO divides by ``max_new_tokens``.
        """
        presets = {
            "grpo": Objective(),
            "dr_grpo": Objective(mean_only, clip, partial(by_constant, length=max_new_tokens)),
            "dapo": Objective(
                z_score, partial(clip, high=0.28), by_token, resample=1, overlong=0.2
            ),
            "gspo": Objective(z_score, sequence_clip, by_sequence),
            "cispo": Objective(z_score, cispo, by_token),
            "rloo": Objective(leave_one_out, reinforce, by_constant),
        }
        if name not in presets:
            raise ValueError(f"There is no preset {name!r}. Choose from: {', '.join(presets)}.")
        return presets[name]

    def overlong_penalty(self, lengths: Tensor, limit: int) -> Tensor:
        """0 for a short reply, falling to -1 at ``limit`` tokens (Yu et al., 2025)."""
        return -(1 - (limit - lengths) / (self.overlong * limit)).clamp(0, 1)

    def describe(self) -> dict[str, Any]:
        """The choices by name, for a run's record."""
        return {field.name: name_of(getattr(self, field.name)) for field in fields(self)}


def name_of(choice: Any) -> Any:
    """A function's name with its bound keywords, for a run's record. Other values stay."""
    if isinstance(choice, partial):
        bound = ", ".join(f"{key}={value}" for key, value in choice.keywords.items())
        return f"{name_of(choice.func)}({bound})"
    return getattr(choice, "__name__", type(choice).__name__) if callable(choice) else choice
