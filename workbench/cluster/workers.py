"""Rollout workers, and the schedule that lets them sample ahead of the trainer."""

import logging
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

import torch
from tensordict import TensorDict

from workbench._base.arguments import as_count
from workbench.chat.interfaces import Bucket, Probe, Trainable
from workbench.chat.policy import ChatPolicy
from workbench.chat.sources import PromptList
from workbench.cluster.actor import START_SECONDS, Actor, ActorLostError, as_timeout, with_gpus
from workbench.cluster.start import check_room
from workbench.cluster.worker import Worker, identity, pack
from workbench.distributed import sync
from workbench.envs.base import EnvBase
from workbench.envs.chat.env import chat_env
from workbench.envs.chat.mixed import MixedEnv
from workbench.envs.seeding import derive

logger = logging.getLogger("workbench")

BUCKET_BYTES = 64 << 20


@dataclass
class _Share:
    """One worker's part of a batch. Its prompts and group ids are fixed before it is sampled."""

    worker: int
    state: dict[str, Any]
    prompts: int
    call: Any = None
    lost: ActorLostError | None = None


@dataclass
class _Job:
    """One batch: the env's state before it, and the oldest weights that sample it."""

    state: dict[str, Any]
    version: int
    shares: list[_Share] = field(default_factory=list)
    batch: TensorDict | None = None


@dataclass
class _Team:
    """The workers of one batch as a ``WeightReceiver``. A lost worker is passed over."""

    members: list[tuple[_Share, Actor]]
    timeout: float

    def load_weights(self, bucket: Bucket) -> None:
        self._call(Worker.load, shared=[self.members[0][1].share(pack(bucket))])

    def finish_sync(self, expected: Probe, version: int) -> float:
        return max(self._call(Worker.finish, expected, version), default=math.nan)

    def _call(self, function: Callable[..., Any], *args: Any, shared: Any = ()) -> list[Any]:
        live = [(share, actor) for share, actor in self.members if not share.lost]
        calls, results = [actor.submit(function, *args, shared=shared) for _, actor in live], []
        for (share, actor), call in zip(live, calls, strict=True):
            with _noting(share):
                results.append(actor.result(call, self.timeout))
        return results


class RolloutWorkers:
    """Ray actors that each build an env and a sampler, and turn prompts into scored episodes.

    A worker that dies or hangs is replaced, and the new one samples the same prompts under the
    same group ids. An error in the env or a reward is raised here, with its traceback.

    Args:
        make_env: Returns a ``ChatEnv`` with rewards. It is called here too, for ``env``.
        make_sampler: Returns a ``TransformersWrapper`` or a ``vLLMWrapper`` of the policy's model,
            with no adapters. It gets the policy's weights, temperature and ``max_new_tokens``.
        count: How many workers.
        options: Ray's options for each, such as ``{"num_gpus": 1}``. By default the workers are
            spread over the GPUs that no other actor of this process has asked for.
        timeout: The most seconds to wait for a worker, after which it counts as dead.
        retries: How often one batch may have its worker replaced, before that is an error.

    Attributes:
        env: This process's env, which holds the position in the data and the size of a batch.
        pids: Each worker's process id, once it has been given work.
        restarts: How many workers have been replaced.
    """

    def __init__(
        self,
        make_env: Callable[[], EnvBase],
        make_sampler: Callable[[], ChatPolicy],
        count: int = 1,
        *,
        options: Mapping[str, Any] | None = None,
        timeout: float = 1800.0,
        retries: int = 2,
    ) -> None:
        if any(not callable(f) or isinstance(f, ChatPolicy) for f in (make_env, make_sampler)):
            raise TypeError(
                "Each worker builds its own env and sampler, so pass functions that return them, "
                "as in RolloutWorkers(lambda: wb.ChatEnv(...), lambda: wb.vLLMWrapper...)."
            )
        self.timeout, self.retries = as_timeout(timeout), as_count(retries, "retries", least=0)
        self.count, self.restarts = as_count(count, "count"), 0
        self.env = make_env()
        _check_env(self.env)
        self._make = partial(Worker, make_env, make_sampler)
        self._options = with_gpus(options or {}, self.count)
        self._identities: dict[int, dict[str, str]] = {}  # What each worker said when greeted.
        self._agreed: dict[int, tuple[Any, Any]] = {}  # The prompts and format that matched that.
        check_room(self._options, self.count)
        self.pids: list[int | None] = [None] * self.count
        self._actors = [self._spawn(worker) for worker in range(self.count)]
        self._jobs: list[_Job] = []
        self._policy: Trainable  # Of the last `collect`, once there are `_terms`.
        self._terms: Any = None

    def collect(self, policy: Trainable, *, max_staleness: int = 0, seed: int = 0) -> TensorDict:
        """The env's next batch, as ``wb.episodes`` gives it.

        With ``max_staleness`` above 0, the workers go on to later batches with the policy's
        present weights. They get a new batch only when one is collected, so they never run away.

        Args:
            policy: Whose weights to sample with. Add 1 to its ``version`` after each batch.
            max_staleness: The most versions by which a batch may lag behind the policy.
            seed: With the group ids, decides what is sampled.
        """
        teams = self._adopt(policy, max_staleness, seed)
        if self._jobs and not 0 <= policy.version - self._jobs[0].version <= max_staleness:
            logger.warning(
                f"A batch from version {self._jobs[0].version} is too stale for version "
                f"{policy.version}, so it is sampled again. Raise max_staleness to avoid that."
            )
            self._jobs.clear()
        self._fill(teams, teams)
        batch = self._finish(self._jobs[0])
        if max_staleness:  # That batch's team is now idle, so its weights can be changed.
            self._fill(teams + 1, teams)
        base = chat_env(self.env)
        base.load_state_dict(_later(self._jobs.pop(0).state, base.prompts_per_batch))
        return batch

    def ahead(self) -> list[TensorDict]:
        """Wait for the batches that are under way, and return them without collecting them."""
        return [self._finish(job) for job in self._jobs]

    def put_back(self, batches: Sequence[TensorDict], policy: Trainable, **terms: int) -> None:
        """Take what ``ahead`` gave as the next batches, for ``collect(policy, **terms)``."""
        self._adopt(policy, **terms)
        base, self._jobs = chat_env(self.env), []
        for number, batch in enumerate(batches):
            state = _later(base.state_dict(), number * base.prompts_per_batch)
            self._jobs.append(_Job(state, int(batch["policy_version"].min()), batch=batch))

    def close(self) -> None:
        """End the workers."""
        while self._actors:
            self._actors.pop().close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"RolloutWorkers({self.count} of {self.env!r}, {self.restarts} replaced)"

    def _adopt(self, policy: Trainable, max_staleness: int, seed: int) -> int:
        """Drop batches that were begun on other terms. Returns the number of teams."""
        if not self._actors:
            raise RuntimeError("These workers have been closed. Make new ones.")
        teams = max(1, min(self.count, as_count(max_staleness, "max_staleness", least=0)))
        _check_env(self.env)
        base = chat_env(self.env)
        base.bind(policy)
        settings = policy.temperature, policy.max_new_tokens
        terms = base.prompts_per_batch, base.group_size, settings, seed, teams
        moved = self._jobs and self._jobs[0].state != base.state_dict()
        if moved or terms != self._terms or policy is not self._policy:
            self._jobs.clear()
        self._policy, self._terms = policy, terms
        return teams

    def _fill(self, jobs: int, teams: int) -> None:
        """Begin batches until ``jobs`` are under way. The teams take turns, a batch each."""
        base = chat_env(self.env)
        size = base.prompts_per_batch
        while len(self._jobs) < jobs:
            job = _Job(_later(base.state_dict(), len(self._jobs) * size), self._policy.version)
            team = range(job.state["groups"] // size % teams, self.count, teams)[:size]
            for place, worker in enumerate(team):
                start, end = (size * n // len(team) for n in (place, place + 1))
                job.shares.append(_Share(worker, _later(job.state, start), end - start))
            self._begin(job.shares)
            self._jobs.append(job)

    def _begin(self, shares: list[_Share]) -> None:
        """Send the weights, a bucket at a time, and then the prompts."""
        _, group_size, settings, seed, _ = self._terms
        for share in shares:
            with _noting(share):
                self._greet(share.worker)
        team = _Team([(share, self._actors[share.worker]) for share in shares], self.timeout)
        sync.send_weights(self._policy, team, BUCKET_BYTES)
        for share in shares:
            if not share.lost:
                order = share.state, (share.prompts, group_size), settings
                own_seed = derive(seed, share.state["groups"])
                share.call = self._actors[share.worker].submit(Worker.sample, *order, own_seed)

    def _finish(self, job: _Job) -> TensorDict:
        if job.batch is None:
            try:
                parts = [self._result(share) for share in job.shares]
            except BaseException:
                self._jobs = []  # Or the next call would only meet the same error.
                raise
            job.batch = torch.cat(parts) if len(parts) > 1 else parts[0]
        return job.batch

    def _result(self, share: _Share) -> TensorDict:
        for attempt in range(self.retries + 1):
            if attempt:
                logger.warning(f"{share.lost} A new worker takes its prompts.")
                share.lost = None
                self._begin([share])
            if not share.lost:
                with _noting(share):
                    return self._actors[share.worker].result(share.call, self.timeout)
            self._actors[share.worker].close()
            self._actors[share.worker] = self._spawn(share.worker)
            self.restarts += 1
        raise ActorLostError(
            f"{share.lost} The {self.retries} retries for its batch are used up. Find the cause, "
            "and then train on, or resume the run."
        ) from share.lost

    def _spawn(self, worker: int) -> Actor:
        self.pids[worker] = None
        self._agreed.pop(worker, None)
        actor = Actor(self._make, f"Rollout worker {worker}", self._options)
        actor.submit(Worker.hello)  # All workers load their models at once.
        return actor

    def _greet(self, worker: int) -> None:
        if self.pids[worker] is None:
            actor = self._actors[worker]
            pid, theirs = actor.result(actor.submit(Worker.hello), max(self.timeout, START_SECONDS))
            self.pids[worker], self._identities[worker] = pid, theirs
        ours = chat_env(self.env).prompts, self._policy.format  # Either may have been replaced.
        if all(map(operator.is_, ours, self._agreed.get(worker, (None, None)))):
            return
        for what, digest in identity(self.env, self._policy.format).items():
            if self._identities[worker][what] != digest:
                raise ValueError(
                    f"Rollout worker {worker} and this process differ in their {what}. Seed any "
                    "shuffling in make_env, and use the policy's tokenizer in make_sampler. For "
                    "other prompts, make new workers."
                )
        self._agreed[worker] = ours


def _check_env(env: EnvBase) -> None:
    """Workers are told only a position in a list of prompts, ahead of any rewards."""
    source = chat_env(env).prompt_source
    if isinstance(env, MixedEnv):
        raise TypeError(
            "RolloutWorkers cannot share out a MixedEnv, which has a position in each of its "
            "envs. Train on it with GRPOTrainer, or give the workers one of its envs."
        )
    if not isinstance(source, PromptList) or hasattr(source, "observe"):
        raise TypeError(
            "RolloutWorkers cannot use a PromptSource: each worker would draw from its own copy, "
            "which hears no rewards. Give the env a list of prompts, or train with GRPOTrainer."
        )


@contextmanager
def _noting(share: _Share) -> Iterator[None]:
    """A lost worker is dealt with when its episodes are needed. The others go on meanwhile."""
    try:
        yield
    except ActorLostError as error:
        share.lost = error


def _later(state: dict[str, Any], prompts: int) -> dict[str, Any]:
    """A ``ChatEnv``'s state after it has given out this many more prompts."""
    return state | {key: state[key] + prompts for key in ("position", "groups")}
