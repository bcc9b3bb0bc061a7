"""GRPO in which workers sample the next batch while this process trains on the last."""

import logging
from collections.abc import Iterator
from typing import Any

from tensordict import TensorDict

from workbench._base import files
from workbench._base.arguments import as_count
from workbench.buffers.ragged_storage import RaggedTokenStorage
from workbench.buffers.replay_buffer import ReplayBuffer
from workbench.cluster.workers import RolloutWorkers
from workbench.distributed import ranks
from workbench.objectives.presets import Objective
from workbench.runs import checkpoints
from workbench.runs.run import Run
from workbench.training.trainer import GRPOTrainer

logger = logging.getLogger("workbench")


class AsyncGRPOTrainer(GRPOTrainer):
    """A ``GRPOTrainer`` whose episodes come from ``RolloutWorkers``, from slightly older weights.

    Each token is weighted by ``min(π / π_sampler, importance_cap)``, which corrects for that.
    Evaluation runs in this process, with the policy.

    Args:
        policy: A ``TransformersWrapper``.
        workers: Where the episodes come from. Their ``env`` is the trainer's.
        objective: An ``Objective``, or the name of a preset.
        max_staleness: The most steps by which the weights that sampled a batch may lag. With 0,
            sampling and training take turns.
        **options: As for ``GRPOTrainer``. ``importance_cap`` is 2 by default.
    """

    def __init__(
        self,
        policy: Any,
        workers: RolloutWorkers,
        objective: Objective | str = "grpo",
        *,
        max_staleness: int = 1,
        **options: Any,
    ) -> None:
        if not isinstance(workers, RolloutWorkers) or options.get("sampler") is not None:
            raise TypeError(
                "The workers have the env and the sampler. Write "
                "AsyncGRPOTrainer(policy, wb.RolloutWorkers(make_env, make_sampler))."
            )
        if ranks.count() > 1:
            raise RuntimeError(
                "AsyncGRPOTrainer trains in one process. Start it without torchrun, or use "
                "GRPOTrainer for a sharded model."
            )
        self.workers = workers
        self.max_staleness = as_count(max_staleness, "max_staleness", least=0)
        if max_staleness and options.get("importance_cap") is None:
            options["importance_cap"] = 2.0
        super().__init__(policy, workers.env, objective, **options)
        self.run.config |= {"workers": workers.count, "max_staleness": self.max_staleness}
        self._restarts = workers.restarts
        self.callbacks.append(self._after_step)
        self._load_ahead()

    def train(self, steps: int, progress: bool = True) -> Run:
        """As ``GRPOTrainer.train``. The workers stay, for more steps or another trainer."""
        run = super().train(steps, progress)
        self._save_ahead()
        return run

    @property
    def _terms(self) -> dict[str, int]:
        return {"max_staleness": self.max_staleness, "seed": self.settings.seed}

    def _rollout(self) -> TensorDict:
        return self.workers.collect(self.policy, **self._terms)

    def _describe(self, sampled: TensorDict) -> dict[str, Any]:
        before, self._restarts = self._restarts, self.workers.restarts
        return super()._describe(sampled) | {
            "staleness": self._staleness(sampled),
            "restarts": self._restarts - before,
            "seconds_in_worker": float(sampled.pop("worker_seconds").max()),
        }

    def _logprob_gap(self, sampled: TensorDict) -> float:
        if sampled["policy_version"][0] == self.policy.version:
            return super()._logprob_gap(sampled)
        return float(sampled["probe_gap"].max())  # The weights that sampled it are gone.

    def _minibatches(self, batch: TensorDict) -> Iterator[TensorDict]:
        if self.buffer is not None:  # max_age counts from a batch's arrival.
            sampler: Any = self.buffer.sampler
            sampler.max_age = self.settings.max_age + self._staleness(batch)
        return super()._minibatches(batch)

    def _staleness(self, batch: TensorDict) -> int:
        return self.policy.version - int(batch["policy_version"].min())

    def _after_step(self, run: Run) -> None:
        if len(run.metrics) % self.settings.checkpoint_every == 0:
            self._save_ahead()

    def _save_ahead(self) -> None:
        """Add the batches under way to the checkpoint, which is whole without them."""
        folder = self.run.path and checkpoints.latest(self.run.path)
        if not folder or not self.max_staleness or (folder / "ahead").exists():
            return
        try:
            batches = self.workers.ahead()
            with files.replacing(folder / "ahead") as draft:
                for number, batch in enumerate(batches):
                    buffer = ReplayBuffer(RaggedTokenStorage(len(batch)), seed=0)
                    buffer.extend(batch)
                    buffer.save(draft / str(number))
        except Exception as error:
            logger.warning(f"A resumed run will sample the batches under way again: {error}")

    def _load_ahead(self) -> None:
        folder = self.run.metrics and self.run.path and checkpoints.latest(self.run.path)
        size = self.env.prompts_per_batch * self.env.group_size
        batches: list[TensorDict] = []
        while folder and (saved := folder / "ahead" / str(len(batches))).is_dir():
            batches.append(ReplayBuffer(RaggedTokenStorage(size), seed=0).load(saved)[:])
        self.workers.put_back(batches, self.policy, **self._terms)
