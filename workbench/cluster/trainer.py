"""GRPO in which workers sample the next batch while this process trains on the last."""

import logging
from typing import Any

from tensordict import TensorDict

from workbench._base.arguments import as_count
from workbench.chat.interfaces import Generator
from workbench.cluster.workers import RolloutWorkers
from workbench.distributed import ranks
from workbench.envs.base import EnvBase
from workbench.envs.chat.env import chat_env
from workbench.objectives.presets import Objective
from workbench.runs import checkpoints, metrics, owned
from workbench.runs.provenance import rows_digest
from workbench.runs.run import Run, load_batch, save_batch
from workbench.training.rollouts import Rollouts
from workbench.training.trainer import GRPOTrainer
from workbench.wrappers.transformers import TransformersWrapper

logger = logging.getLogger("workbench")


class WorkerRollouts(Rollouts):
    """A source whose episodes come from Ray workers. The policy itself only evaluates."""

    def __init__(
        self,
        workers: RolloutWorkers,
        policy: TransformersWrapper,
        max_staleness: int,
        seed: int,
        resample: int,
    ) -> None:
        self.workers = workers
        super().__init__(workers.env, policy, policy, seed, resample)
        self._restarts = {workers: workers.restarts}
        self.terms = {"max_staleness": max_staleness, "seed": seed}
        self._metrics: dict[str, Any] = {}

    @property
    def env(self) -> EnvBase:
        return self.workers.env

    @env.setter
    def env(self, env: EnvBase) -> None:
        if env is not self.workers.env:
            raise ValueError(
                "Each worker has built its own env, so this one would not be used. Write "
                "trainer.workers = wb.RolloutWorkers(make_env, make_sampler) with the new env."
            )

    def __call__(self, step: int) -> TensorDict:
        batch = super().__call__(step)
        before = self._restarts.get(self.workers, 0)
        self._restarts = {self.workers: self.workers.restarts}
        self._metrics = {
            "staleness": metrics.staleness(batch, self.policy),
            "restarts": self.workers.restarts - before,
            "seconds_in_worker": float(batch.pop("worker_seconds").max()),
        }
        return batch

    def draw(self) -> TensorDict:
        return self.workers.collect(self.policy, **self.terms)

    def after_update(self) -> dict[str, Any]:
        return self._metrics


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

    source: WorkerRollouts

    def __init__(
        self,
        policy: TransformersWrapper,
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
        self._first = workers, as_count(max_staleness, "max_staleness", least=0)
        if max_staleness and options.get("importance_cap") is None:
            options["importance_cap"] = 2.0
        super().__init__(policy, workers.env, objective, **options)
        self.callbacks.append(self._after_step)
        self._load_ahead()

    @property
    def workers(self) -> RolloutWorkers:
        """Where the episodes come from. New workers with the same prompts go on from the last."""
        return self.source.workers

    @workers.setter
    def workers(self, workers: RolloutWorkers) -> None:
        old, new = chat_env(self.env), chat_env(workers.env)
        if rows_digest([old.seed, *old.prompts]) == rows_digest([new.seed, *new.prompts]):
            new.load_state_dict(old.state_dict())
        self.source.workers = workers

    @property
    def max_staleness(self) -> int:
        """The most steps by which a batch may lag. It may be changed between steps."""
        return self.source.terms["max_staleness"]

    @max_staleness.setter
    def max_staleness(self, steps: int) -> None:
        self.source.terms["max_staleness"] = as_count(steps, "max_staleness", least=0)
        if steps and self.settings.importance_cap is None:
            logger.warning(
                "This trainer has no importance_cap, so it does not correct for stale batches. "
                "Make it with importance_cap=2."
            )

    def train(self, steps: int, progress: bool = True) -> Run:
        """As ``GRPOTrainer.train``. The workers stay, for more steps or another trainer."""
        run = super().train(steps, progress)
        self._save_ahead()
        return run

    def describe(self) -> dict[str, Any]:
        own = {"workers": self.workers.count, "max_staleness": self.max_staleness}
        return super().describe() | own

    def make_source(
        self,
        env: EnvBase,
        policy: TransformersWrapper,
        sampler: Generator,
        seed: int,
        resample: int,
    ) -> Rollouts:
        workers, max_staleness = self._first
        return WorkerRollouts(workers, policy, max_staleness, seed, resample)

    def _after_step(self, run: Run) -> None:
        if len(run.metrics) % self.checkpoint_every == 0:
            self._save_ahead()

    def _save_ahead(self) -> None:
        """Add the batches under way to the checkpoint, which is whole without them."""
        folder = self.run.path and checkpoints.folder_of(self.run.path, len(self.run.metrics))
        if not (folder and folder.is_dir() and self.max_staleness) or (folder / "ahead").exists():
            return
        try:
            batches = self.workers.ahead()
            with self._writing(), owned.publishing(folder / "ahead") as draft:
                for number, batch in enumerate(batches):
                    save_batch(batch, draft / str(number))
        except Exception as error:
            logger.warning(f"A resumed run will sample the batches under way again: {error}")

    def _load_ahead(self) -> None:
        folder = self.run.path and checkpoints.folder_of(self.run.path, len(self.run.metrics))
        batches: list[TensorDict] = []
        while folder and (saved := folder / "ahead" / str(len(batches))).is_dir():
            batches.append(load_batch(saved, self.source.size))
        self.workers.put_back(batches, self.policy, **self.source.terms)
