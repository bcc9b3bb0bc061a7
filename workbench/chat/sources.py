"""Where an env's prompts come from."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, runtime_checkable


@runtime_checkable
class PromptSource(Protocol):
    """Gives an env its next prompts, and has a state so that a run can resume."""

    def next_prompts(self, count: int) -> Sequence[Any]:
        """``count`` prompts, each a string, a list of messages or a row."""

    def state_dict(self) -> dict[str, Any]:
        """What ``load_state_dict`` needs to go on from here, as values that JSON can hold."""

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from what ``state_dict`` returned."""
