"""``workbench sft``, ``dpo`` and ``reward``: the commands that train on a written data set."""

import warnings
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from tyro.conf import Positional

import workbench as wb
from workbench.cli.options import DEFAULT_MODEL, Columns, Hardware, at_least
from workbench.cli.resuming import claim, train_and_save
from workbench.training.settings import Settings


@dataclass(frozen=True)
class DataSettings:
    """How to train on a data set."""

    batch_size: int = 8
    """Rows or pairs in each step."""
    lr: float | None = Settings.lr
    """AdamW's learning rate. By default 5e-6, or 1e-4 for LoRA."""
    warmup: int = Settings.warmup
    """Steps over which the learning rate rises."""
    schedule: Literal["constant", "linear", "cosine"] = Settings.schedule
    """What the learning rate does after the warm-up."""
    decay_steps: int | None = Settings.decay_steps
    """The last step of a linear or cosine schedule."""
    max_grad_norm: float = Settings.max_grad_norm
    """A longer gradient is scaled down to this length."""
    seed: int = Settings.seed
    """Seeds the order of the data, and any new weights."""
    eval_every: int | None = Settings.eval_every
    """Steps between evaluations on --eval. There is always one before and one after."""
    checkpoint_every: int = Settings.checkpoint_every
    """Steps between checkpoints. There is always one at the end and on an interrupt."""
    keep_checkpoints: int | None = Settings.keep_checkpoints
    """Keep this many of the latest checkpoints, each with its model. By default one."""
    keep_best: bool = Settings.keep_best
    """Also keep the checkpoint with the best held-out result."""

    def check(self, steps: int, lora: int | None, eval: str | None) -> None:
        """Refuse what cannot work, before a model is loaded."""
        at_least(1, steps=steps, batch_size=self.batch_size, lora=1 if lora is None else lora)
        Settings(**{name: value for name, value in vars(self).items() if name != "batch_size"})
        if (self.eval_every or self.keep_best) and eval is None:
            raise ValueError("--eval-every and --keep-best need held-out data. Add --eval DATA.")


def sft(
    data: Positional[str],
    model: str = DEFAULT_MODEL,
    steps: int = 100,
    turns: Literal["all", "last"] = "all",
    lora: int | None = None,
    out: Path | None = None,
    eval: str | None = None,
    resume: bool = False,
    settings: DataSettings = DataSettings(),
    columns: Columns = Columns(),
    hardware: Hardware = Hardware(),
) -> None:
    """Train a model to write the replies in your data.

    Args:
        data: A file or a hub data set, of conversations or of prompts with their replies.
        model: A hub id or a folder.
        steps: The total number of steps, also on resume.
        turns: Train every message of the assistant, or only each conversation's last.
        lora: Train adapters of this rank instead of all weights.
        out: The run's folder. By default a new one under runs/.
        eval: Held-out data, for the loss before and after.
        resume: Continue the run in --out. Its flags are remembered.
    """

    def make(rows: Any, held_out: Any, **options: Any) -> "wb.Loop":
        policy = hardware.load(model, lora=lora, seed=settings.seed)
        return wb.SFTTrainer(policy, rows, eval_rows=held_out, turns=turns, **options)

    settings.check(steps, lora, eval)
    _run(make, wb.load_conversations, data, eval, columns, steps, out, resume, settings)


def dpo(
    data: Positional[str],
    model: str = DEFAULT_MODEL,
    steps: int = 100,
    beta: float = 0.1,
    loss: Literal["sigmoid", "ipo", "sigmoid_norm"] = "sigmoid",
    lora: int | None = None,
    out: Path | None = None,
    eval: str | None = None,
    resume: bool = False,
    settings: DataSettings = DataSettings(),
    columns: Columns = Columns(),
    hardware: Hardware = Hardware(),
) -> None:
    """Train a model to prefer the chosen reply of each pair to the rejected one.

    Args:
        data: A file or a hub data set, with the columns 'chosen' and 'rejected'.
        model: A hub id or a folder. It is also the reference.
        steps: The total number of steps, also on resume.
        beta: The higher it is, the nearer the model stays to its start.
        loss: DPO's own loss, IPO's, or DPO's on log-ratios per token.
        lora: Train adapters of this rank instead of all weights.
        out: The run's folder. By default a new one under runs/.
        eval: Held-out pairs, for the loss and the accuracy before and after.
        resume: Continue the run in --out. Its flags are remembered.
    """

    def make(pairs: Any, held_out: Any, **options: Any) -> "wb.Loop":
        policy = hardware.load(model, lora=lora, seed=settings.seed)
        return wb.DPOTrainer(policy, pairs, beta, loss=loss, eval_pairs=held_out, **options)

    settings.check(steps, lora, eval)
    _run(make, wb.load_pairs, data, eval, columns, steps, out, resume, settings)


def reward(
    data: Positional[str],
    model: str = DEFAULT_MODEL,
    steps: int = 100,
    center: float = 0.0,
    lora: int | None = None,
    out: Path | None = None,
    eval: str | None = None,
    resume: bool = False,
    settings: DataSettings = DataSettings(),
    columns: Columns = Columns(),
    hardware: Hardware = Hardware(),
) -> None:
    """Train a reward model to score the chosen reply of each pair above the rejected one.

    Args:
        data: A file or a hub data set, with the columns 'chosen' and 'rejected'.
        model: A hub id or a folder: a sequence classifier, or a language model to put a head on.
        steps: The total number of steps, also on resume.
        center: The weight of a term that keeps the scores around 0.
        lora: Train the head and adapters of this rank instead of all weights.
        out: The run's folder. By default a new one under runs/.
        eval: Held-out pairs, for the accuracy before and after.
        resume: Continue the run in --out. Its flags are remembered.
    """

    def make(pairs: Any, held_out: Any, **options: Any) -> "wb.Loop":
        loading: dict[str, Any] = vars(hardware) | {"lora": lora, "seed": settings.seed}
        scorer = wb.RewardModel.from_pretrained(model, **loading)
        return wb.RewardTrainer(scorer, pairs, eval_pairs=held_out, center=center, **options)

    settings.check(steps, lora, eval)
    _run(make, wb.load_pairs, data, eval, columns, steps, out, resume, settings)


def _run(
    make: Callable[..., "wb.Loop"],
    load: Callable[..., list[Any]],
    data: str,
    eval: str | None,
    columns: Columns,
    steps: int,
    out: Path | None,
    resume: bool,
    settings: DataSettings,
) -> None:
    from workbench.distributed import ranks

    rows, held_out = columns.read(data, load), None if eval is None else columns.read(eval, load)
    out = claim(out, Path(data).stem, resume)
    with warnings.catch_warnings():  # The trainer reads the rows again, and has nothing to add.
        warnings.filterwarnings("ignore", "The data: ")
        trainer = make(rows, held_out, out=out, resume=resume, **asdict(settings))
    run = train_and_save(trainer, steps)
    if ranks.rank():
        return
    first, last = run.metrics[0], run.metrics[-1]
    print(f"\nTraining loss   {first['loss']:.3g} at step 1, {last['loss']:.3g} at step {steps}")
    before, after = run.summary["before"], run.summary["after"]
    if before and after:
        print(f"Held-out loss   {before['eval_loss']:.3g} before, {after['eval_loss']:.3g} after")
    else:
        print("Held-out loss   not measured: it needs --eval DATA")
    if after and "pair_accuracy" in after:
        print(
            f"Held-out pairs  {after['pair_accuracy']:.1%} of {after['rows']} moved the right way "
            f"(95% interval {after['pair_low']:.1%} to {after['pair_high']:.1%})"
        )
    if after and "accuracy" in after:
        print(
            f"Held-out pairs  {after['accuracy']:.1%} of {after['pairs']} ranked rightly "
            f"(95% interval {after['low']:.1%} to {after['high']:.1%})"
        )
    print(f"Model           {out / 'model'}")
