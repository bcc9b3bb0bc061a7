"""What ``workbench demo`` and ``workbench train`` print when they have finished."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from workbench.runs.run import Run
from workbench.tasks.correct import best_constant
from workbench.training.statistics import paired_interval
from workbench.views.curves import learning_curve


def report(run: Run, answered: Sequence[Mapping[str, Any]]) -> None:
    """``answered`` has the held-out rows if replies were judged by their answers, or is empty."""
    assert run.path is not None
    before, after = run.summary["before"], run.summary["after"]
    if before and after:
        print("\nReplies to held-out prompts")
        for old, new in zip(before["examples"], after["examples"], strict=True):
            print(f"  {_quote(old['prompt'])}")
            for when, example in [("before", old), ("after", new)]:
                verdict = "right" if example["correct"] else "wrong"
                print(f"    {when:<6}  {verdict}  {_quote(example['reply'])}")
        print(f"\nAccuracy on {after['prompts']} held-out prompts, with 95% intervals")
        for when, score in [("before", before), ("after", after)]:
            print(
                f"  {when:<6} {score['accuracy']:6.1%} ({score['low']:.1%} to {score['high']:.1%})"
            )
        # A run that an earlier release began has no marks from before.
        if gain := _paired(after.get("marks"), before.get("marks")):
            print("  gain   {:+6.1%} ({:+.1%} to {:+.1%})".format(*gain))
        if "marks" in after and (constant := best_constant(answered)):
            _compare_with_constant(after, *constant)
    else:
        print("\nReplies to training prompts (add --eval DATA for a held-out accuracy)")
        for step in sorted({1, len(run.metrics)}):
            episode = run.rollout(step)[0]
            print(f"  step {step}  reward {episode['reward']:.2f}  {_quote(episode['response'])}")
    learning_curve(run).savefig(run.path / "learning_curve.png", dpi=150)
    print(
        f"\nLearning curve  {run.path / 'learning_curve.png'}\nModel           {run.path / 'model'}"
    )


def _compare_with_constant(after: Mapping[str, Any], answer: str, hits: Sequence[bool]) -> None:
    print(f"The best constant answer, {_quote(answer)}, gets {sum(hits) / after['prompts']:.1%}.")
    lead = _paired(after["marks"], "".join("01"[hit] for hit in hits))
    if lead and lead[1] <= 0:
        print(
            "The trained model is not clearly better than that, so any gain may come from the "
            "form of its replies or from guessing a common answer."
        )


def _paired(ours: str | None, theirs: str | None) -> tuple[float, float, float] | None:
    """The mean of our marks less theirs, and its 95% interval, where both were scored."""
    pairs = zip(ours, theirs, strict=True) if ours and theirs else ()
    gains = torch.tensor([int(a) - int(b) for a, b in pairs if "-" not in (a, b)]).double()
    return (float(gains.mean()), *paired_interval(gains)) if len(gains) else None


def _quote(text: str) -> str:
    """On one line, with a terminal's control characters spelled out."""
    return repr(text if len(text) <= 160 else f"{text[:80]} ... {text[-75:]}")
