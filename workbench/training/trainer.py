"""``GRPOTrainer``: rollouts and GRPO, put together on the loop."""

import logging
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from workbench.chat.branching import Branched, branched
from workbench.chat.format import ChatFormat
from workbench.chat.interfaces import Generator, Trainable
from workbench.chat.policy import ChatPolicy
from workbench.envs.base import EnvBase
from workbench.envs.chat.env import ChatEnv, chat_env
from workbench.objectives.credit import Credit
from workbench.objectives.grpo import GRPOLoss
from workbench.objectives.presets import Objective, name_of
from workbench.runs import provenance
from workbench.runs.run import Run
from workbench.tasks.correct import check_answers
from workbench.training.evaluation import evaluate
from workbench.training.grpo import CREDITS, GRPO
from workbench.training.policy_loop import PolicyLoop, held_by
from workbench.training.rollouts import Rollouts
from workbench.training.settings import Settings
from workbench.wrappers.transformers import TransformersWrapper

logger = logging.getLogger("workbench")


class GRPOTrainer(PolicyLoop):
    """Trains a policy on a ``ChatEnv`` with rewards.

    Under ``torchrun`` it shards the policy over the ranks; see docs/sharding.md.

    Args:
        policy: A ``TransformersWrapper``.
        env: A ``ChatEnv`` with a ``Reward`` appended.
        objective: An ``Objective``, or the name of a preset.
        out: A folder for the run: metrics, episodes, checkpoints and the model. Without one, the
            run is kept in memory and nothing is written.
        resume: Continue the run in ``out``. Pass the model that it started with or, if there is
            no KL term, the run's own latest model.
        eval_prompts: Held-out rows, for the accuracy before and after.
        callbacks: Functions of the ``Run``, called after each step.
        sampler: A second policy, or any ``Generator``, that does the sampling. If it is a
            ``WeightReceiver``, it gets the policy's weights after each step.
        credit: Which tokens get the credit for a reward: ``"episode"``, ``"turn"``, ``"tree"``,
            or a function like those of ``wb.credit``.
        branch: Sample each group as a tree that forks at ``"turns"`` or at uncertain ``"tokens"``.
            For other options, pass a function such as ``partial(wb.branched, width=3)``.
        **settings: The fields of ``wb.Settings``, such as ``lr``, ``kl`` and ``seed``.
    """

    source: Rollouts
    algorithm: GRPO
    env, sampler = held_by("source", "env", "sampler")
    loss, objective, buffer = held_by("algorithm", "loss", "objective", "buffer")
    # A subclass that learns from more than rewards replaces these.
    _make_loss: Callable[..., GRPOLoss] = GRPOLoss
    _make_algorithm: Callable[..., GRPO] = GRPO
    _needs_rewards = True

    def __init__(
        self,
        policy: TransformersWrapper,
        env: EnvBase,
        objective: Objective | str = "grpo",
        *,
        out: str | os.PathLike[str] | None = None,
        resume: bool = False,
        eval_prompts: Sequence[Any] | None = None,
        callbacks: Sequence[Callable[[Run], Any]] = (),
        sampler: Generator | None = None,
        credit: str | Credit = "episode",
        branch: str | Callable[[ChatPolicy], ChatPolicy] | None = None,
        **settings: Any,
    ) -> None:
        if not callable(credit) and credit not in tuple(CREDITS):
            raise ValueError(f"credit must be episode, turn, tree or a function, not {credit!r}.")
        assign = credit if callable(credit) else CREDITS[credit]
        self._choices = {"credit": credit, "branch": branch}
        chosen, sampler = Settings(**settings), policy if sampler is None else sampler
        precisions = provenance.precision(policy), str(getattr(sampler, "dtype", ""))
        if chosen.importance_cap is None and any(name.endswith("16") for name in precisions):
            # In 16 bits, rounding makes the sampler differ, and the ratio would be clipped for it.
            chosen = replace(chosen, importance_cap=2.0)
        if (chosen.eval_every or chosen.keep_best) and eval_prompts is None:
            needy = "eval_every" if chosen.eval_every else "keep_best"
            raise ValueError(f"{needy} needs held-out prompts: pass eval_prompts, or --eval.")
        loss = self._make_loss(
            policy,
            objective,
            kl=chosen.kl,
            kl_estimator=chosen.kl_estimator,
            entropy=chosen.entropy,
            importance_cap=chosen.importance_cap,
        )
        _check_sampler(sampler, policy)
        _check_env(env, chosen, self._needs_rewards)
        check_answers(env)
        source = self.make_source(env, policy, sampler, chosen.seed, loss.objective.resample)
        with source.acting() as actor:
            env.bind(actor)
            if branch is not None:
                source.branch = branch if callable(branch) else partial(branched, at=branch)
                source.branch(actor)  # Bad options are refused before the run's folder is made.
                _check_branching(source, branch, credit)
            context = getattr(actor, "context_length", None) or math.inf
            if actor.max_new_tokens >= context:
                logger.warning(
                    f"max_new_tokens is {actor.max_new_tokens}, but a prompt and its reply must "
                    f"fit the model's context of {context} tokens, where replies are cut. Lower it."
                )
        self.eval_prompts = eval_prompts
        self._preset = objective if isinstance(objective, str) else "custom"
        algorithm = partial(self._make_algorithm, loss, chosen, source, assign)
        super().__init__(policy, source, algorithm, out, resume, callbacks, self._accuracy, True)
        source.sync()

    def make_source(
        self,
        env: EnvBase,
        policy: TransformersWrapper,
        sampler: Generator,
        seed: int,
        resample: int,
    ) -> Rollouts:
        """Where the episodes come from. A subclass may get them elsewhere."""
        return Rollouts(env, policy, sampler, seed, resample)

    def describe(self) -> dict[str, Any]:
        config = super().describe() | {"objective": self._preset} | self.objective.describe()
        config |= {"max_new_tokens": self.source.max_new_tokens}
        config |= {key: name_of(choice) for key, choice in self._choices.items()}
        return config | {"sampler": type(self.sampler).__name__} | provenance.of_env(self.env)

    def identify(self) -> dict[str, Any]:
        config, base, held_out = super().identify(), chat_env(self.env), self.eval_prompts
        config["details"] |= provenance.settings_of(
            env=base, transforms=self.env.transforms, objective=self.objective, **self._choices
        )
        config["data_digest"] = provenance.rows_digest(base.prompts)
        config["eval_digest"] = None if held_out is None else provenance.rows_digest(held_out)
        return config

    def _accuracy(self) -> dict[str, Any] | None:
        if self.eval_prompts is None:
            return None
        self.source.sync()
        asked, first = (self.sampler, self.env, self.eval_prompts), not self.run.metrics
        found = evaluate(*asked, like=self.policy, warn=first)
        # One character for each prompt, so that two evaluations can be paired after a resume.
        marks = "".join({1: "1", 0: "0"}.get(right, "-") for right in found.correct[:, 0].tolist())
        return found.summary() | {"marks": marks}


def _check_sampler(sampler: Generator, policy: Trainable) -> None:
    if isinstance(sampler, Branched):
        raise ValueError("A trainer does its own branching. Pass branch=, not a branched sampler.")
    # A sampler of the user's own may have settings, forward them from a wrapper, or have none.
    temperature = getattr(sampler, "temperature", policy.temperature)
    if not policy.temperature or policy.temperature != temperature:
        raise ValueError(
            "Training needs one temperature above 0, so that a group's samples differ, but the "
            f"policy has {policy.temperature} and the sampler {temperature}."
        )
    if isinstance(own := getattr(sampler, "format", None), ChatFormat):
        formats = [own]
    else:  # Any one of the wrappers that it holds may be the one that samples.
        held = getattr(sampler, "__dict__", {}).values()
        formats = [each.format for each in held if isinstance(each, ChatPolicy)]
    digests = set(map(provenance.format_digest, formats))
    if digests and provenance.format_digest(policy.format) not in digests:
        raise ValueError(
            "The sampler has another chat template, template_args, inline_tools or stop ids than "
            "the policy. Give both the same."
        )


def _check_branching(source: Rollouts, branch: object, credit: object) -> None:
    if type(source).draw is not Rollouts.draw:
        raise ValueError("Only episodes sampled in this process can branch. Leave out branch=.")
    if branch == "turns" and chat_env(source.env).max_turns == 1:
        raise ValueError("Episodes of one turn cannot branch at turns. Use branch='tokens'.")
    if credit == "episode":
        logger.warning(
            "Episode credit compares a branch with its own rows, which weakens the gradient of "
            "early tokens. With branching, use credit='tree' (--credit tree) or 'turn'."
        )


def _check_env(env: EnvBase, settings: Settings, needs_rewards: bool) -> None:
    base = chat_env(env)
    if needs_rewards and base.group_size < 2:
        raise ValueError(
            "A group of one has nothing to be compared with. Use group_size=2 or more."
        )
    if needs_rewards and type(env) is ChatEnv:  # A subclass may give rewards itself.
        raise ValueError("This env gives no reward. Use env.append_transform(wb.Reward(function)).")
    if (groups := base.prompts_per_batch * (settings.max_age + 1)) % settings.minibatches:
        raise ValueError(
            f"{groups} groups a step do not divide into {settings.minibatches} minibatches. "
            "Change the number of prompts or of minibatches."
        )
