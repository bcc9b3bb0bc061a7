"""``workbench distill``."""

from dataclasses import asdict
from pathlib import Path
from typing import Literal

from tyro.conf import Positional

import workbench as wb
from workbench.cli.options import DEFAULT_MODEL, Columns, Hardware, append_rewards, at_least
from workbench.cli.resuming import claim, train_and_save
from workbench.training.settings import Settings


def distill(
    data: Positional[str],
    teacher: str,
    model: str = DEFAULT_MODEL,
    direction: Literal["reverse", "forward"] = "reverse",
    reward: str | None = None,
    teacher_weight: float = 1.0,
    steps: int = 100,
    prompts: int = 8,
    group_size: int | None = None,
    max_new_tokens: int = 256,
    temperature: float = 1.0,
    lora: int | None = None,
    system: str | None = None,
    out: Path | None = None,
    eval: str | None = None,
    resume: bool = False,
    settings: Settings = Settings(),
    columns: Columns = Columns(),
    hardware: Hardware = Hardware(),
) -> None:
    """Train a model toward a teacher, on its own replies to your prompts.

    Args:
        data: A file of prompts, or a hub data set. It needs no answers.
        teacher: A hub id or a folder, with the same tokenizer as the model.
        model: The student: a hub id or a folder.
        direction: 'reverse' is KL(student || teacher), and 'forward' swaps the two.
        reward: Also learn from this reward with GRPO: 'answer' or FILE.py:FUNCTION.
        teacher_weight: The weight of the KL in the loss.
        steps: The total number of steps, also on resume.
        prompts: Prompts in each step.
        group_size: Samples for each prompt. By default 1, or 8 with a reward.
        max_new_tokens: The most tokens in a reply.
        temperature: For sampling, and for both models' distributions.
        lora: Train adapters of this rank instead of all weights.
        system: The system message for rows that have none.
        out: The run's folder. By default a new one under runs/.
        eval: Held-out prompts, for the KL (with a reward, the accuracy) before and after.
        resume: Continue the run in --out. Its flags are remembered.
    """
    from workbench._base.random_state import seed_globals
    from workbench.distributed import ranks

    group_size = (8 if reward else 1) if group_size is None else group_size
    at_least(1, steps=steps, prompts=prompts, group_size=group_size, max_new_tokens=max_new_tokens)
    rows = columns.load(data, reward)
    held_out = None if eval is None else columns.load(eval, reward)
    out = claim(out, Path(data).stem, resume)
    seed_globals(settings.seed)
    env = wb.ChatEnv(rows, group_size, prompts, seed=settings.seed, system=system)
    sampling = {"max_new_tokens": max_new_tokens, "temperature": temperature}
    trainer = wb.DistillTrainer(
        hardware.load(model, lora=lora, seed=settings.seed, **sampling),
        append_rewards(env, reward) if reward else env,
        hardware.load(teacher),
        direction=direction,
        teacher_weight=teacher_weight,
        out=out,
        resume=resume,
        eval_prompts=held_out,
        **asdict(settings),
    )
    run = train_and_save(trainer, steps)
    if not ranks.rank():
        first, last = (run.metrics[index]["teacher_kl"] for index in (0, -1))
        print(f"\nKL to the teacher  {first:.3g} at step 1, {last:.3g} at step {steps}")
        before, after = run.summary["before"], run.summary["after"]
        if before and after:
            key = next(iter(after))
            name, style = ("accuracy", ".1%") if key == "accuracy" else ("KL", ".3g")
            print(f"Held-out {name:10}{before[key]:{style}} before, {after[key]:{style}} after")
        print(f"Model              {out / 'model'}")
