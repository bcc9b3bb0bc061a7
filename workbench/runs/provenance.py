"""What a run was made from, and whether another run continues it."""

import hashlib
import json
import platform
from collections.abc import Iterable, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from workbench.chat.format import ChatFormat
from workbench.chat.interfaces import Trainable
from workbench.distributed import ranks
from workbench.envs.base import EnvBase
from workbench.envs.chat.env import chat_env
from workbench.envs.graph.terms import RewardTerm
from workbench.wrappers.transformers import TransformersWrapper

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


def precision(policy: Trainable) -> str:
    return str(policy.autocast or next(policy.model.parameters()).dtype).removeprefix("torch.")


def of_policy(policy: TransformersWrapper, digests: bool) -> dict[str, Any]:
    """A run's record of its policy and its machine."""
    packages = ("workbench", "torch", "tensordict", "transformers")
    config = {
        "model": policy.model.config.name_or_path,
        "trained_parameters": sum(weight.numel() for weight in policy.parameters()),
        "precision": precision(policy),
        "temperature": policy.temperature,
        "lora": _adapters(policy.model),
        "path": policy.path,
        "token_budget": policy.token_budget,
        "device": str(policy.device),
        "threads": torch.get_num_threads(),
        "ranks": ranks.count(),
        "versions": {"python": platform.python_version()}
        | {name: metadata.version(name) for name in packages},
    }
    if digests:
        config["model_digest"] = _model_digest(policy.model)
        config["template_digest"] = format_digest(policy.format)
    return config


def of_env(env: EnvBase, eval_prompts: Any, digests: bool) -> dict[str, Any]:
    """A run's record of its env and its data."""
    base = chat_env(env)
    terms = [t for t in env.transforms if isinstance(t, RewardTerm)]
    config = {
        "prompts": base.prompts_per_batch,
        "group_size": base.group_size,
        "system": base.system,
        "shuffle": base.shuffle,
        "max_turns": base.max_turns,
        "max_total_tokens": base.max_total_tokens,
        "tools": [schema["function"]["name"] for schema in base.tools.schemas],
        "rewards": {name: weight for term in terms for name, weight in term.weights.items()},
    }
    if digests:
        config["data_digest"] = rows_digest(base.prompts)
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


def format_digest(format: ChatFormat) -> str:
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
