"""Keeping a policy's sizes within the device's memory."""

import gc
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

import torch

from workbench._base.devices import free_memory, is_out_of_memory
from workbench.distributed import ranks
from workbench.wrappers.memory import Needs, Plan

T = TypeVar("T")


class Planned(ABC):
    """The part of ``TransformersWrapper`` that chooses its sizes, and shrinks them at need."""

    model: Any
    autocast: torch.dtype | None
    token_budget: int
    cache_tokens: int
    gradient_checkpointing: bool
    _planned_budget: int | None  # If token_budget differs from this, the user has chosen it.

    @property
    @abstractmethod
    def device(self) -> torch.device: ...

    def plan_memory(self) -> Plan:
        """What a step will take. Unless a budget was given, the sizes shrink until it fits."""
        plan = self._plan()
        if ranks.count() > 1:  # Ranks must agree on their sizes, whatever each has free.
            return plan
        with suppress(RuntimeError):  # A model that can give no gradient keeps its sizes.
            plan = replace(plan, needs=Needs.of(self.model, self.autocast))
        if self.token_budget == self._planned_budget:
            self._adopt(plan := plan.fitted())
            self._planned_budget = plan.token_budget
        return plan

    def within_memory(self, work: Callable[[], T], *, sampling: bool = False) -> T:
        """Call ``work``, and call it again with smaller passes each time that memory runs out."""
        while True:
            try:
                return work()
            except RuntimeError as error:
                if not (is_out_of_memory(error) and self._prepare_retry()):
                    raise
                less = self._plan().with_less(sampling)
            gc.collect()  # Outside the handler, as the error's traceback holds the activations.
            self._adopt(less)

    @abstractmethod
    def _prepare_retry(self) -> bool:
        """Drop what the failed attempt left behind. Returns whether another may be made."""

    def _plan(self) -> Plan:
        sizes = self.token_budget, self.cache_tokens, self.gradient_checkpointing
        return Plan(*sizes, self.device, free_memory(self.device))

    def _adopt(self, plan: Plan) -> None:
        self.token_budget, self.cache_tokens = plan.token_budget, plan.cache_tokens
        self.gradient_checkpointing = plan.gradient_checkpointing
