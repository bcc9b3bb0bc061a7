"""A run's model as a folder that needs neither workbench nor peft. See docs/export.md."""

import json
import logging
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any, Literal, cast

import torch
import transformers
from safetensors import SafetensorError
from torch import Tensor
from transformers import AutoTokenizer, GenerationConfig

from workbench._base import files
from workbench._base.progress import bars_as_text
from workbench.chat.format import ChatFormat
from workbench.runs import card, checkpoints, owned, provenance
from workbench.runs.run import Run
from workbench.runs.sweeps import Source
from workbench.transforms.reward_model import RewardModel
from workbench.wrappers import adapters, loading

logger = logging.getLogger("workbench")

_PROBE = "The quick brown fox counts 12 + 30 = 42 sheep, and then it falls asleep."
_TOLERANCE = 0.01  # Merging in float32 moves a log-prob by far less.


@bars_as_text()
def export(
    run: Source,
    out: str | os.PathLike[str],
    *,
    step: int | Literal["best"] | None = None,
    dtype: str | torch.dtype = "float32",
    base: str | os.PathLike[str] | None = None,
    force: bool = False,
) -> Path:
    """Write a run's whole model, with adapters merged, its tokenizer and a model card.

    The files are loaded again with plain transformers, and must score a text as the run's model
    does before they appear in ``out``.

    Args:
        run: A run that has a folder, or that folder.
        out: A new or empty folder.
        step: The step of a kept checkpoint, or ``"best"``. By default the latest model.
        dtype: ``"bfloat16"`` halves the size, and rounds the weights.
        base: Where the base model of the run's adapters is, if it has moved.
        force: Merge the adapters even if their base is not the one that the run recorded.

    Returns:
        The folder.
    """
    run = run if isinstance(run, Run) else Run.load(run)
    dtype, out = loading.as_dtype(dtype), Path(out).expanduser()
    number, folder = _choose(run, step)
    config = _config_at(run, number)
    with _publishing(out) as draft:
        model, tokenizer = _load(folder, base)
        if not force and adapters.stored_config(str(folder.resolve()), {}):
            _match_base(model, config)
        probe = torch.tensor([tokenizer.encode(_PROBE)[:32]])
        expected = _scores(model, probe)
        model = _merged(model) if getattr(model, "peft_config", None) else model
        notes = _sample_as_the_run_did(model, tokenizer, config) if model.can_generate() else []
        model.to(dtype).save_pretrained(draft)
        tokenizer.save_pretrained(draft)
        for path in draft.glob("*.safetensors"):  # safetensors lets only their owner read them.
            shutil.copymode(draft / "config.json", path)
        model = type(model).from_pretrained(draft, dtype=torch.float32)
        gap = float((_scores(model, probe) - expected).abs().max())
        if not gap <= (_TOLERANCE if dtype.itemsize > 2 else torch.finfo().max):
            raise ValueError(
                f"Saved whole in {dtype}, the model of {folder} scores a text up to {gap:.2g} "
                "differently, so nothing was exported. Use float32, or load that folder as it is."
            )
        if dtype == torch.bfloat16:
            logger.warning(
                "bfloat16 rounds small updates away, and with them most of what a short run has "
                f"learned. Evaluate {out}, or export in float32."
            )
        exported = card.Exported(out.resolve().name, number, dtype, gap, model, tokenizer, notes)
        card.make(run, config, exported).save(draft / "README.md")
        del model, exported  # Windows cannot move a file that is mapped into memory.
    return out


def _choose(run: Run, step: int | Literal["best"] | None) -> tuple[int | None, Path]:
    """The step, if it is known, and its model's folder."""
    if run.path is None:
        raise ValueError("This run has no folder. Train with out=, or use policy.save(folder).")
    number = run.best_step if step == "best" else step or max(run.models, default=None)
    if step is not None or number is not None:
        folder = run.model_folder(cast(int, number) if step is None else step)
    elif run.config["format"] > 1 or not (folder := run.path / "model").is_dir():
        raise FileNotFoundError(
            f"{run.path} has no whole model. A run saves one when it stops, so wait for it, or "
            "resume it if it was killed."
        )
    for path in folder.glob("*.safetensors"):
        if owned.has_changed(path):
            raise ValueError(f"{path} has changed since it was written. Restore it from a copy.")
    if step is None and number and number < len(run.metrics):
        logger.warning(f"The run is at step {len(run.metrics)}, but its model is of step {number}.")
    return number, folder


def _config_at(run: Run, step: int | None) -> dict[str, Any]:
    """The settings may have been changed after the step."""
    state = checkpoints.folder_of(cast(Path, run.path), step or 0) / "state.json"
    return run.config | (files.read_json(state).get("config", {}) if state.is_file() else {})


@contextmanager
def _publishing(out: Path) -> Iterator[Path]:
    """Yields a draft folder, whose files move into ``out`` once the block has ended well."""

    def check() -> None:
        # Hidden files, such as those of a fresh clone of a hub repository, are not in the way.
        if os.path.lexists(out) and (not out.is_dir() or any(out.glob("[!.]*"))):
            raise FileExistsError(f"{out} is not an empty folder. Export to a new one.")

    check()
    out.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(".partial", ".export-", out if out.is_dir() else out.parent) as work:
        (draft := Path(work, "model")).mkdir()
        try:
            yield draft
        except SafetensorError as error:
            raise OSError(f"{out} could not be written: {error}. Free some space.") from None
        check()
        if out.is_dir():
            for path in list(draft.iterdir()):
                path.rename(out / path.name)
        else:
            draft.rename(out)


def _load(folder: Path, base: str | os.PathLike[str] | None) -> tuple[Any, Any]:
    """The model in float32 on the CPU, and its tokenizer."""
    name, config = str(folder.resolve()), folder / "config.json"
    if not adapters.stored_config(name, {}):
        if base is not None:
            raise ValueError(f"{folder} holds a whole model, which needs no base. Leave base out.")
        kinds = files.read_json(config).get("architectures") if config.is_file() else None
        if "SequenceClassification" in str(kinds):
            scorer = RewardModel.from_pretrained(name, device="cpu")
            return scorer.model, scorer.tokenizer
        return loading.load(name, torch.float32)
    if base is not None:
        model = adapters.load(loading.load(base, torch.float32)[0], name, {})
        return model, AutoTokenizer.from_pretrained(name)
    try:
        return loading.load(name, torch.float32)
    except ValueError as error:
        error.add_note("To export, you can also name the base model with --base (base=).")
        raise


def _match_base(model: Any, config: Mapping[str, Any]) -> None:
    """Raise unless the base is the run's, and round it if the run loaded it in 16 bits.

    Adapters fit any model of the right shape, such as a base that has since been trained further.
    """
    advice = "Name the right one with --base (base=), or merge all the same with --force."
    recorded, now = config.get("details", {}), provenance.settings_of(model=model.config.to_dict())
    # Another release of transformers may spell the same settings in another way.
    if config.get("versions", {}).get("transformers") == transformers.__version__:
        for key, value in json.loads(json.dumps(files.finite(now))).items():
            if recorded.get(key, value) != value:
                raise ValueError(
                    f"The run's base model had {key}={recorded[key]}, but {model.name_or_path} "
                    f"has {value}. {advice}"
                )
    digests = {key: config[key] for key in ("model_digest", "frozen_digest") if key in config}
    weights = list(model.named_parameters())
    for dtype in (torch.float32, torch.bfloat16):
        rounded = [(name, weight.to(dtype)) for name, weight in weights]
        holder = SimpleNamespace(model=SimpleNamespace(named_parameters=rounded.copy))
        if not digests or digests.items() & provenance.of_start(cast(Any, holder)).items():
            for (_, weight), (name, seen) in zip(weights, rounded, strict=True):
                if not weight.requires_grad and "lora_" not in name:
                    weight.copy_(seen)
            return
    raise ValueError(
        f"{model.name_or_path} has other weights than the base model that the run's adapters were "
        f"trained on. {advice}"
    )


def _merged(model: Any) -> Any:
    was_tied, whole = model.config.get_text_config().tie_word_embeddings, adapters.merged(model)
    head, embeddings = whole.get_output_embeddings(), whole.get_input_embeddings()
    if was_tied and torch.equal(head.weight, embeddings.weight):  # One copy will do in the file.
        whole.config.tie_word_embeddings = whole.config.get_text_config().tie_word_embeddings = True
        head.weight = embeddings.weight
    return whole


def _sample_as_the_run_did(model: Any, tokenizer: Any, config: Mapping[str, Any]) -> list[str]:
    """Replace the generation settings, which the policy ignored. Returns notes for the card."""
    details, old = config.get("details", {}), model.generation_config
    ids = list(details.get("stop_ids", ()))
    for found in (old.eos_token_id, getattr(model.config.get_text_config(), "eos_token_id", None)):
        ids += [found] if isinstance(found, int) else found or []
    options: dict[str, Any] = {"template_args": card.template_args(config), "stop_ids": ids}
    format = ChatFormat(tokenizer, inline_tools=details.get("inline_tools", False), **options)
    first = [tokenizer.eos_token_id] if tokenizer.eos_token_id is not None else []
    model.generation_config = GenerationConfig(
        bos_token_id=old.bos_token_id,
        eos_token_id=list(dict.fromkeys([*first, *sorted(format.stop_ids)])) or None,
        pad_token_id=tokenizer.pad_token_id,
        do_sample=True,
        temperature=config.get("temperature") or 1.0,
        top_k=0,
    )
    if config.get("template_digest") in (None, provenance.format_digest(format)):
        return []
    note = (
        "The run used template arguments, inline tools, stop ids or a chat template that these "
        "files do not hold. Prompt the model as the run did."
    )
    logger.warning(note)
    return [note]


@torch.no_grad()
def _scores(model: Any, tokens: Tensor) -> Tensor:
    """The log-probs of the tokens, or a reward model's score."""
    logits = model.eval()(input_ids=tokens).logits[0]
    return logits[:-1].log_softmax(-1).gather(1, tokens[0, 1:, None]) if logits.ndim > 1 else logits
