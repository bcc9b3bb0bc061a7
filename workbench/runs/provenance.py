"""What a run was made from, and whether a folder may be written to or resumed."""

import hashlib
import json
import os
import platform
from collections.abc import Iterable, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

import workbench
from workbench.distributed import ranks

RUN_FILES = ("config.json", "metrics.jsonl", "summary.json", "model", "checkpoints", "rollouts")
# These may change on resuming: none alters what is being trained, or on what.
_FREE = {
    *("format", "steps", "eval_every", "checkpoint_every", "model", "versions", "device"),
    *("threads", "ranks", "path", "token_budget", "sampler"),
}
_MEANING = {
    "model_digest": "another model. Resume from the model that it started with, not a trained one",
    "template_digest": "another chat template or other stop ids. Resume with the same tokenizer",
    "data_digest": "other training data. Resume with the same prompts",
    "eval_digest": "other evaluation data. Resume with the same evaluation prompts",
}


def claim(out: str | os.PathLike[str], resume: bool) -> Path:
    """The folder for a run, made if need be. Raises if a run in it would be overwritten."""
    path = Path(out).expanduser()
    if resume and not path.is_dir():
        raise FileNotFoundError(f"There is no run folder {path} to resume. Check the path.")
    found = [name for name in RUN_FILES if (path / name).exists()]
    if found and not (resume and "config.json" in found):
        raise FileExistsError(
            f"{path} already holds a run ({found[0]}). Choose another folder"
            + ("." if resume else ", or continue that run with --resume (resume=True).")
        )
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OSError(
            f"{path} cannot be made a folder: {error.strerror}. Choose another."
        ) from None
    if not os.access(path, os.W_OK):
        raise PermissionError(f"{path} cannot be written to. Choose another folder.")
    return path


def precision(policy: Any) -> str:
    return str(policy.autocast or next(policy.model.parameters()).dtype).removeprefix("torch.")


def describe(
    policy: Any, sampler: Any, env: Any, eval_prompts: Any, digests: bool
) -> dict[str, Any]:
    """A run's record of its policy, data and machine."""
    transforms = getattr(env, "transforms", ())
    config = {
        "model": policy.model.config.name_or_path,
        "trained_parameters": sum(weight.numel() for weight in policy.parameters()),
        "precision": precision(policy),
        "temperature": policy.temperature,
        "max_new_tokens": sampler.max_new_tokens,
        "sampler": type(sampler).__name__,
        "prompts": env.prompts_per_batch,
        "group_size": env.group_size,
        **{
            key: getattr(env, key) for key in ("system", "shuffle", "max_turns", "max_total_tokens")
        },
        "tools": [schema["function"]["name"] for schema in env.tools.schemas],
        "lora": _adapters(policy.model),
        "rewards": {n: w for t in transforms for n, w in getattr(t, "weights", {}).items()},
        "path": policy.path,
        "token_budget": policy.token_budget,
        "device": str(policy.device),
        "threads": torch.get_num_threads(),
        "ranks": ranks.count(),
        "versions": {
            "workbench": vars(workbench)["__version__"],
            "python": platform.python_version(),
        }
        | {name: metadata.version(name) for name in ("torch", "tensordict", "transformers")},
    }
    if digests:
        config["model_digest"] = _model_digest(policy.model)
        config["template_digest"] = format_digest(policy.format)
        config["data_digest"] = rows_digest(env.prompts)
        config["eval_digest"] = eval_prompts and rows_digest(eval_prompts)
    return config


def check_same(saved: Mapping[str, Any], now: Mapping[str, Any], path: Path) -> None:
    """Raise unless ``now`` continues the run that ``saved`` describes."""
    keys = [key for key in now if key in saved and key not in _FREE]
    for key in sorted(keys, key=lambda key: key not in _MEANING):
        if saved[key] == json.loads(json.dumps(now[key])):
            continue
        if key in _MEANING:
            raise ValueError(f"The run in {path} was made with {_MEANING[key]}.")
        raise ValueError(
            f"The run in {path} has {key}={saved[key]}, not {now[key]}. Resume with the same "
            f"settings, or start a new run from {path / 'model'}."
        )


def _adapters(model: Any) -> str | None:
    keys = ("r", "lora_alpha", "use_rslora", "use_dora", "init_lora_weights")
    configs = getattr(model, "peft_config", {}).values()
    return ", ".join(f"{key}={getattr(c, key, None)}" for c in configs for key in keys) or None


def format_digest(format: Any) -> str:
    settings = [format.tokenizer.chat_template, format.inline_tools, sorted(format.stop_ids)]
    return rows_digest([*settings, *sorted(format.template.arguments.items())])


def _model_digest(model: torch.nn.Module) -> str:
    digest = hashlib.sha256()
    for name, weight in model.named_parameters():
        if "lora_" not in name:  # Adapters start at random, and the checkpoint has them.
            digest.update(ranks.whole(weight).flatten().cpu().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def rows_digest(rows: Iterable[Any]) -> str:
    def plain(value: Any) -> Any:
        if isinstance(value, Mapping):
            return dict(value)
        # An arbitrary object's text holds its address, which differs in each process.
        return type(value).__name__ if " at 0x" in repr(value) else repr(value)

    digest = hashlib.sha256()
    for row in rows:
        digest.update(json.dumps(row, default=plain).encode())
    return digest.hexdigest()
