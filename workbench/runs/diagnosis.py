"""Why a run is not learning, read from its metrics."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

# A trend is the mean of the last steps against the mean of the first.
WINDOW = 5


@dataclass(frozen=True)
class Fault:
    """One thing that is wrong with a run."""

    name: str
    evidence: str
    advice: str

    def __str__(self) -> str:
        return f"{self.evidence} {self.advice}"


class Diagnosis(list[Fault]):
    """The faults of a run; empty if none was found."""

    def __repr__(self) -> str:
        return "\n".join(f"- {fault.name}: {fault}" for fault in self) or "No fault found."


def diagnose(
    metrics: Sequence[Mapping[str, Any]], summary: Mapping[str, Any], config: Mapping[str, Any]
) -> Diagnosis:
    faults = list(_gap(metrics, config))
    if not metrics or "no_spread" not in metrics[0]:  # The other faults are those of groups.
        return Diagnosis(faults)
    if all(row["reward"] is None for row in metrics[-WINDOW:]):
        advice = "See why the reward function returns None."
        faults.append(
            Fault("not scored", "No recent episode was scored, so none is trained.", advice)
        )
    elif len(metrics) >= WINDOW:
        faults += _signal(metrics)
    if len(metrics) >= 2 * WINDOW:
        faults += _reward_without_accuracy(metrics, summary)
    return Diagnosis(faults)


def _series(metrics: Sequence[Mapping[str, Any]], key: str) -> list[float]:
    return [row[key] for row in metrics if row.get(key) is not None] or [0.0]


def _gap(metrics: Sequence[Mapping[str, Any]], config: Mapping[str, Any]) -> Iterator[Fault]:
    gap = max(_series(metrics, "logprob_gap"))
    if gap > (1e-2 if config.get("importance_cap") is None else 1.0):
        yield Fault(
            "logprob gap",
            f"Sampling and training log-probs of the same weights differ by up to {gap:.2g}, "
            "so the model that samples is not the one that is trained.",
            "Give both the same temperature and precision, run `workbench check`, "
            "or correct for it with importance_cap=2.",
        )


def _signal(metrics: Sequence[Mapping[str, Any]]) -> Iterator[Fault]:
    def early(key: str) -> float:
        return fmean(_series(metrics[:WINDOW], key))

    def late(key: str) -> float:
        return fmean(_series(metrics[-WINDOW:], key))

    # Groups that agree, and a low entropy, are also what a solved task looks like.
    solved = late("reward") >= 0.7 * max(1.0, *_series(metrics, "reward_max"))
    if late("no_spread") >= 0.85 and not solved:
        yield Fault(
            "no spread",
            f"In {late('no_spread'):.0%} of the groups of the last {WINDOW} steps every sample got "
            f"the same reward (mean {late('reward'):.2f}), so they gave no gradient.",
            "Use easier prompts, worked examples, larger groups or a higher temperature, and read "
            "some replies to see that the reward can tell them apart.",
        )
    start = max(early("entropy"), _series(metrics, "entropy")[0])
    if late("entropy") < 0.2 * start and not solved:
        yield Fault(
            "entropy collapse",
            f"Entropy fell from {start:.2f} to {late('entropy'):.2f} nats a token with the reward "
            f"still at {late('reward'):.2f}: the policy has stopped exploring.",
            "Start again with a lower learning rate, a warm-up, more prompts a step, or a KL term.",
        )
    if late("truncated") >= 0.5 and not solved:
        yield Fault(
            "replies cut off",
            f"{late('truncated'):.0%} of the last {WINDOW} steps' episodes hit a length limit.",
            "Raise max_new_tokens, or ask for shorter replies in the prompt.",
        )
    if late("kl") > 2:
        yield Fault(
            "KL blow-up",
            f"The KL to the reference has reached {late('kl'):.3g} nats a token.",
            "Lower the learning rate, or raise kl.",
        )


def _reward_without_accuracy(
    metrics: Sequence[Mapping[str, Any]], summary: Mapping[str, Any]
) -> Iterator[Fault]:
    before = summary.get("before")
    measured = [(row["step"], row["accuracy"]) for row in metrics if "accuracy" in row]
    if summary.get("after"):
        measured.append((len(metrics), summary["after"]["accuracy"]))
    if not before or not measured or before["accuracy"] > 0.9:
        return
    step, accuracy = measured[-1]
    rewards = _series(metrics[:step], "reward")
    if len(rewards) < 2 * WINDOW:
        return
    first, last = rewards[:WINDOW], rewards[-WINDOW:]
    noise = ((stdev(first) ** 2 + stdev(last) ** 2) / WINDOW) ** 0.5
    if fmean(last) - fmean(first) > 2.5 * noise and accuracy <= before["accuracy"] + 0.02:
        yield Fault(
            "reward without accuracy",
            f"The reward rose from {fmean(first):.2f} to {fmean(last):.2f}, but held-out accuracy "
            f"went from {before['accuracy']:.0%} to {accuracy:.0%}.",
            "Read the latest replies: the reward may pay for something other than being right. "
            "If they are right, the policy has memorised its prompts and needs more.",
        )
