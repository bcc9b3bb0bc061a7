"""``workbench demo`` and ``workbench train``."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Literal

from tyro.conf import Positional

import workbench as wb
from workbench._base import files
from workbench.cli.options import (
    DEFAULT_MODEL,
    Backend,
    Columns,
    Hardware,
    _import,
    _member,
    append_rewards,
    at_least,
)
from workbench.cli.resuming import claim, train_and_save
from workbench.training.settings import Settings

Preset = Literal["grpo", "dr_grpo", "dapo", "gspo", "cispo", "rloo"]
Credit = Literal["episode", "turn", "tree"]


def demo(
    seed: int = 0,
    out: Path | None = None,
    steps: int = 48,
    prompts: int = 16,
    objective: Preset = "grpo",
    minibatches: int = 1,
    lora: int | None = None,
    lr: float | None = None,
    resume: bool = False,
    task: Literal["largest", "guess"] = "largest",
    credit: Credit | None = None,
    hardware: Hardware = Hardware(),
    sampling: Backend = Backend(),
) -> None:
    """Teach a 135M model to do a small task from reward alone, in a few minutes on a CPU.

    Args:
        seed: Seeds the order of the questions and the sampling.
        out: The run's folder. By default a new one under runs/.
        steps: The total number of steps.
        prompts: Prompts in each step.
        objective: A member of the GRPO family.
        minibatches: Updates in each step.
        lora: Train adapters of this rank instead of all weights.
        lr: The learning rate.
        resume: Continue the run in --out.
        task: Pick the largest of four numbers, or find a number from 1 to 7 in three guesses.
        credit: Which tokens get the credit for a reward. By default 'tree' for the guessing game.
    """
    at_least(1, steps=steps, prompts=prompts)
    sampling.check()
    env: wb.EnvBase
    own: dict[str, Any]
    if task == "guess":
        own = {"lr": 1e-5, "warmup": 4, "entropy": 0.05, "entropy_steps": steps}
        env = wb.GameEnv(wb.GuessNumber, group_size=6, prompts_per_batch=prompts, seed=seed)
        held_out, tokens, credit = list[Any](range(7)), 1, credit or "tree"
    else:
        own = {"lr": 8e-6, "warmup": steps // 6, "schedule": "linear", "decay_steps": steps}
        largest = wb.largest_number()
        env = wb.ChatEnv(largest.train, group_size=16, prompts_per_batch=prompts, seed=seed)
        env = env.append_transform(wb.Reward(largest.correct))
        held_out, tokens, credit = largest.held_out, 6, credit or "episode"
    own |= {"lr": lr} if lr is not None or lora else {}
    settings = Settings(**own, minibatches=minibatches, seed=seed)
    out = claim(out, "demo", resume)
    if hardware.dtype is None and not lora and not _began_in_bfloat16(out):
        hardware = replace(hardware, dtype="float32")  # bfloat16 would round the updates away.
    policy = hardware.load(DEFAULT_MODEL, max_new_tokens=tokens, lora=lora, seed=seed)
    options = {"out": out, "resume": resume, "eval_prompts": held_out, "credit": credit}
    _run(policy, env, objective, settings, steps, sampling, task == "largest", **options)


def train(
    data: Positional[str | None] = None,
    model: str = DEFAULT_MODEL,
    reward: str = "answer",
    correct: str | None = None,
    steps: int = 100,
    prompts: int = 8,
    group_size: int = 8,
    max_new_tokens: int = 256,
    temperature: float = 1.0,
    objective: Preset = "grpo",
    lora: int | None = None,
    system: str | None = None,
    input_mode: Literal["history", "text"] | None = None,
    out: Path | None = None,
    eval: str | None = None,
    resume: bool = False,
    tensorboard: bool = False,
    credit: Credit = "episode",
    branch: Literal["turns", "tokens"] | None = None,
    game: str | None = None,
    max_turns: int = 8,
    eval_games: int = 100,
    game_timeout: float = 60.0,
    settings: Settings = Settings(),
    columns: Columns = Columns(),
    hardware: Hardware = Hardware(),
    sampling: Backend = Backend(),
    examples: str | None = None,
) -> None:
    """Train a model with GRPO on your own prompts or game.

    Args:
        data: A file of prompts, or a hub data set. It cycles when it runs out. A game needs none.
        model: A hub id or a folder.
        reward: 'answer' compares the reply's final answer with the row's. FILE.py:FUNCTION is a
            function of your own. A game gives its own rewards, to which a function is added.
        correct: What counts as right in the accuracy, if not a reward of 1 or more: 'answer' or
            FILE.py:FUNCTION. It is not trained on.
        steps: The total number of steps, also on resume.
        prompts: Prompts in each step.
        group_size: Samples for each prompt.
        max_new_tokens: The most tokens in a reply.
        temperature: For sampling and training alike.
        objective: A member of the GRPO family.
        lora: Train adapters of this rank instead of all weights.
        system: The system message for rows that have none.
        input_mode: 'text' gives the prompts to a base model as they are, with no chat template.
        out: The run's folder. By default a new one under runs/.
        eval: Held-out prompts, for the accuracy before and after.
        resume: Continue the run in --out. Its flags are remembered.
        tensorboard: Also log to tensorboard/ in the run's folder.
        credit: Which tokens get the credit for a reward.
        branch: Sample each group as a tree that forks at 'turns' or at uncertain 'tokens'. Use it
            with --credit turn or tree.
        game: FILE.py:CLASS, a game to play. It gets the rows of DATA, if there are any.
        max_turns: The most replies in one game.
        eval_games: Held-out seeds to play before and after, for a game with no DATA.
        game_timeout: Seconds to wait for each call of a game.
        examples: A file like DATA with a few solved rows. They open every conversation, which
            shows a small model the form of an answer.
    """
    from workbench._base.random_state import seed_globals

    at_least(1, steps=steps, prompts=prompts, max_new_tokens=max_new_tokens)
    at_least(0, eval_games=eval_games)
    at_least(2, group_size=group_size)
    at_least(1, lora=1 if lora is None else lora)
    if not temperature > 0:
        raise ValueError(f"Training needs a --temperature above 0, not {temperature}.")
    if data is None and game is None:
        raise ValueError("Give DATA, a file of prompts, or --game FILE.py:CLASS.")
    if correct and reward == "answer" and not game:
        raise ValueError("--reward answer already says what is right. Leave out --correct.")
    if examples is not None and (game or input_mode == "text"):
        raise ValueError("--examples are chat turns. Leave them out with --game or plain text.")
    sampling.check()
    added = None if game and reward == "answer" else reward
    rows = None if data is None else columns.load(data, added, correct, examples=examples)
    held_out: Any = None
    if eval is not None:
        held_out = columns.load(eval, added, correct, examples=examples, held_out=True)
    out = claim(out, Path(data or "game").stem, resume)
    seed_globals(settings.seed)
    shape: dict[str, Any] = {"group_size": group_size, "prompts_per_batch": prompts}
    shape |= {"seed": settings.seed, "system": system, "prompts": rows}
    env: wb.EnvBase
    if game:
        env = wb.GameEnv(_named("--game", game), max_turns=max_turns, timeout=game_timeout, **shape)
        if data is None and eval is None and eval_games:
            held_out = range(eval_games)
    else:
        env = wb.ChatEnv(**shape)
    if added:
        env = append_rewards(env, added, correct)
    elif correct:
        env = env.append_transform(wb.Reward(_named("--correct", correct), 0, "correct"))
    callbacks = [wb.TensorBoard()] if tensorboard else []
    policy = hardware.load(
        model,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        lora=lora,
        seed=settings.seed,
        input_mode=input_mode,
    )
    seed_globals(settings.seed)  # Again: some libraries draw a number when they are imported.
    options = {"out": out, "resume": resume, "eval_prompts": held_out, "callbacks": callbacks}
    options |= {"credit": credit, "branch": branch}
    checks_answers = not game and (correct or reward) == "answer"
    _run(policy, env, objective, settings, steps, sampling, checks_answers, **options)


def _began_in_bfloat16(out: Path) -> bool:
    config = out / "config.json"
    return config.is_file() and files.read_json(config).get("precision") == "bfloat16"


def _named(flag: str, name: str) -> Any:
    file, _, member = name.rpartition(":")
    if not file.endswith(".py") or not (path := Path(file).expanduser()).is_file():
        raise ValueError(f"{flag} must be FILE.py:NAME with a file that exists, not {name!r}.")
    return _member(_import(path), path, member)


def _run(
    policy: "wb.TransformersWrapper",
    env: "wb.EnvBase",
    objective: str,
    settings: Settings,
    steps: int,
    sampling: Backend,
    checks_answers: bool,
    **options: Any,
) -> None:
    from workbench.cli.report import report
    from workbench.distributed import ranks

    options["sampler"] = sampling.load(policy)
    trainer = wb.GRPOTrainer(policy, env, objective, **options, **asdict(settings))
    run = train_and_save(trainer, steps)
    if not ranks.rank():
        report(run, (options["eval_prompts"] or ()) if checks_answers else ())
