"""What a run was made from, and whether another run continues it."""

import hashlib
import inspect
import json
import logging
import platform
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from workbench._base import files
from workbench.chat.format import ChatFormat
from workbench.chat.interfaces import Trainable
from workbench.distributed import ranks
from workbench.envs.base import EnvBase
from workbench.envs.chat.env import chat_env
from workbench.envs.graph.terms import RewardTerm
from workbench.wrappers.transformers import TransformersWrapper

logger = logging.getLogger("workbench")

# These describe the weights that a run began with, so they are recorded once.
START = ("model_digest", "adapter_digest")
# All that is recorded must be the same on resuming, except these, which change no result.
_FREE = {
    *("format", "steps", "model", "versions", "device", "threads", "ranks", "path", "sampler"),
    *("token_budget", "eval_every", "checkpoint_every", "keep_checkpoints", "keep_best"),
    *("workers", "command", "details", "trained_digest"),
}
# Nor do these, among the settings of a model, its adapters, an env or a transform.
_INCIDENTAL = {
    *("self", "prompts", "resources", "use_cache", "dtype", "architectures", "_name_or_path"),
    *("transformers_version", "peft_version", "inference_mode", "task_type", "auto_mapping"),
    *("base_model_name_or_path", "revision"),
}
_MEANING = {
    "model_digest": "another model. Load the model that it started with, and resume with that",
    "adapter_digest": "other starting adapters. Load the model as it was at the start, and resume",
    "frozen_digest": "another model. Load the model that it started with, and resume with that",
    "template_digest": "another chat template or other stop ids. Resume with the same tokenizer",
    "data_digest": "other training data. Resume with the prompts that it was last trained on",
    "eval_digest": "other evaluation data. Resume with the same evaluation prompts",
}
_helpers: WeakKeyDictionary[TransformersWrapper, str] = WeakKeyDictionary()


def continued(saved: Mapping[str, Any], now: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """Raise unless ``now`` continues the run that ``saved`` describes. Returns its ``START``."""
    old, new = (
        json.loads(json.dumps(files.finite({**each, **each.get("details", {})})))
        for each in (saved, now)
    )
    # The run's own latest weights will do in place of its first, unless a reference needs those.
    is_own = new.get("trained_digest", 0) == old.get("trained_digest") and not new["has_reference"]
    keys = [key for key in new if key in old and key not in _FREE and old[key] != new[key]]
    for key in sorted(keys, key=lambda key: key not in _MEANING):
        if key.endswith(":code"):
            logger.warning(f"The code of {key[:-5]} has changed since {path} was last trained.")
        elif key in _MEANING and not (is_own and key in START):
            raise ValueError(f"The run in {path} was made with {_MEANING[key]}.")
        elif key not in _MEANING:
            raise ValueError(
                f"The run in {path} has {key}={old[key]}, not {new[key]}. Resume with the same "
                f"settings, or start a new run from {path / 'model'}."
            )
    if new.get("adapter_digest") and new["has_reference"] and "adapter_digest" not in old:
        logger.warning(
            f"{path} does not record which adapters it started from. The KL term is now measured "
            "from this policy's, so these must be the starting adapters and not the trained ones."
        )
    return {key: saved[key] for key in START if key in saved}


def precision(policy: Trainable) -> str:
    return str(policy.autocast or next(policy.model.parameters()).dtype).removeprefix("torch.")


def of_start(policy: Trainable) -> dict[str, Any]:
    """Digests of a policy's weights. New adapters are random, but change nothing, and have none."""
    weights = dict(policy.model.named_parameters())
    adapters = {name: weight for name, weight in weights.items() if "lora_" in name}
    zeros = [ranks.whole(w) for n, w in adapters.items() if "lora_B" in n or "embedding_A" in n]
    frozen = [weight for weight in weights.values() if not weight.requires_grad]
    whole = _digest(weight for name, weight in weights.items() if name not in adapters)
    return {
        "model_digest": whole,
        "adapter_digest": _digest(adapters.values()) if any(w.any() for w in zeros) else None,
        "frozen_digest": whole if len(frozen) == len(weights) - len(adapters) else _digest(frozen),
    }


def of_policy(policy: TransformersWrapper) -> dict[str, Any]:
    """A run's record of its policy and its machine."""
    packages = ("workbench", "torch", "tensordict", "transformers")
    return {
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


def details_of_policy(policy: TransformersWrapper) -> dict[str, Any]:
    """Every setting of the model and its adapters, and a mark of the present weights."""
    model: Any = policy.model
    adapters = [config.to_dict() for config in getattr(model, "peft_config", {}).values()]
    details = settings_of(model=model.config.to_dict(), adapters=adapters)
    sample = torch.cat([ranks.whole(w).flatten()[::61].float() for w in policy.parameters()])
    return details | {"input_mode": policy.input_mode, "trained_digest": _digest([sample])}


def of_env(env: EnvBase) -> dict[str, Any]:
    """The settings of an env that a person looks for in a run's record."""
    base, terms = chat_env(env), [t for t in env.transforms if isinstance(t, RewardTerm)]
    return {
        "prompts": base.prompts_per_batch,
        "group_size": base.group_size,
        "system": base.system,
        "shuffle": base.shuffle,
        "max_turns": base.max_turns,
        "max_total_tokens": base.max_total_tokens,
        "tools": [schema["function"]["name"] for schema in base.tools.schemas],
        "rewards": {name: weight for term in terms for name, weight in term.weights.items()},
    }


def settings_of(**things: Any) -> dict[str, Any]:
    """Every plain setting of these objects, by dotted name.

    An object's settings are the attributes that its constructor's parameters name, so a new
    parameter is recorded, and compared on resuming, without being listed anywhere.
    """
    return dict(pair for name, thing in things.items() for pair in _settings(thing, name))


def _settings(thing: Any, name: str) -> Iterator[tuple[str, Any]]:
    parts: Mapping[Any, Any] = {}
    if isinstance(thing, str | int | float | None):
        yield name, thing
    elif isinstance(thing, TransformersWrapper):  # A reference or a teacher, which stands still.
        if thing not in _helpers:
            _helpers[thing] = _digest(thing.model.parameters())
        yield f"{name}.weights", _helpers[thing]
    elif isinstance(thing, set | frozenset):
        yield name, sorted(map(str, thing))
    elif isinstance(thing, Mapping | list | tuple):
        if len(thing) <= 200:  # Anything longer is data.
            parts = thing if isinstance(thing, Mapping) else dict(enumerate(thing))
    elif isinstance(thing, partial):
        parts = {"function": thing.func, **dict(enumerate(thing.args)), **thing.keywords}
    elif inspect.isroutine(thing) or inspect.isclass(thing):
        with suppress(OSError, TypeError):  # A renamed function is the same, so only code counts.
            if not str(thing.__module__).startswith("workbench."):
                yield f"{name}:code", rows_digest([inspect.getsource(thing)])[:16]
    elif not _restores_itself(thing):
        makers = [vars(cls).get("__init__") for cls in type(thing).__mro__]
        keys = [k for f in makers if inspect.isfunction(f) for k in inspect.signature(f).parameters]
        names = {*getattr(thing, "__dict__", ()), *dir(type(thing))} - _INCIDENTAL
        parts = {key: getattr(thing, key, None) for key in keys if key in names}
    for key, part in parts.items() if name.count(".") < 5 else ():
        if key not in _INCIDENTAL and isinstance(key, str | int):
            yield from _settings(part, f"{name}.{key}")


def _restores_itself(thing: Any) -> bool:
    """Whether a user's class has its own state, which may hold what its constructor was given."""
    own = getattr(type(thing), "state_dict", None)
    return own is not None and not own.__module__.startswith("workbench.")


def _adapters(model: Any) -> str | None:
    keys = ("r", "lora_alpha", "use_rslora", "use_dora", "init_lora_weights")
    configs = getattr(model, "peft_config", {}).values()
    return ", ".join(f"{key}={getattr(c, key, None)}" for c in configs for key in keys) or None


def format_digest(format: ChatFormat) -> str:
    settings = [format.tokenizer.chat_template, format.inline_tools, sorted(format.stop_ids)]
    return rows_digest([*settings, *sorted(format.template.arguments.items())])


def _digest(weights: Iterable[Tensor]) -> str:
    digest = hashlib.sha256()
    for weight in weights:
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
