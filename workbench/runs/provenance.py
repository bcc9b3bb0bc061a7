"""What a run was made from, and whether another run continues it."""

import hashlib
import inspect
import json
import logging
import platform
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from workbench._base import devices, files
from workbench.chat.format import ChatFormat
from workbench.chat.interfaces import Trainable
from workbench.distributed import ranks
from workbench.envs.base import EnvBase
from workbench.envs.chat.env import chat_env
from workbench.envs.graph.terms import RewardTerm
from workbench.transforms.reward_model import RewardModel
from workbench.wrappers.transformers import TransformersWrapper

logger = logging.getLogger("workbench")

# These describe the weights that a run began with, so they are recorded once.
START = ("model_digest", "adapter_digest", "rounded_digest")
_LOOPS = ("format", "steps", "command")  # These are added to the config that a loop is given.
# All that a trainer records must be the same on resuming, except these, which change no result.
_FREE = {
    *(*_LOOPS, "model", "versions", "device", "threads", "ranks", "path", "sampler"),
    *("token_budget", "eval_every", "checkpoint_every", "keep_checkpoints", "keep_best"),
    *("workers", "max_staleness", "details", "trained_digest", "hardware", "teacher"),
}
# Nor do these, among the settings of a model, its adapters, an env or a transform.
_INCIDENTAL = {
    *("self", "prompts", "resources", "use_cache", "dtype", "architectures", "_name_or_path"),
    *("transformers_version", "peft_version", "inference_mode", "task_type", "auto_mapping"),
    *("base_model_name_or_path", "revision", "pad_token_id", "url", "timeout", "retries"),
    *("in_keys", "out_keys", "root_keys", "inverse_keys", "token_budget", "device"),
}
# What a run that does not record one of these settings was made with.
_UNRECORDED = {"credit": "episode", "branch": None}
_RELOAD = "Load the model again as it was when the run started, and resume with that"
_MEANING = {
    "model_digest": f"another model. {_RELOAD}",
    "adapter_digest": f"other starting adapters. {_RELOAD}",
    "frozen_digest": f"another model. {_RELOAD}",
    "rounded_digest": f"another model. {_RELOAD}",
    "template_digest": "another chat template or other stop ids. Resume with the same tokenizer, "
    "template_args and inline_tools",
    "data_digest": "other training data. Resume with the data that it was last trained on",
    "eval_digest": "other evaluation data. Resume with the same evaluation prompts",
}
_ITEM = re.compile(r"\..*\.\d+[.#]")  # As in transforms.0.fn.log.7#
_helpers: WeakKeyDictionary[Any, dict[str, Any]] = WeakKeyDictionary()


def continued(saved: Mapping[str, Any], now: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """Raise unless ``now`` continues the run that ``saved`` describes. Returns its ``START``."""
    old, new = (json.loads(json.dumps(files.finite(dict(each)))) for each in (saved, now))
    moved = None
    if "template_digest" in new:  # A trainer's record, to which each release may add.
        old, new = _UNRECORDED | old | old.get("details", {}), new | new["details"]
        keys = [key for key in new if key in old and key not in _FREE and old[key] != new[key]]
        if moved := _change_of_hardware(old, new):
            keys = [key for key in keys if not _follows_hardware(key, old, new)]
        if "model_digest" in keys and new.get("lora") and _is_rounded_base(old, new, path):
            keys.remove("model_digest")
        # An argument that the user's code has gained or lost. A list's items may be just a log.
        ends = sorted(key for key in old.keys() ^ new.keys() if key.endswith("#"))
        keys += [key for key in ends if "details" in old and not _ITEM.search(key)]
    else:
        keys = [key for key in new | old if key not in _LOOPS and old.get(key) != new.get(key)]
    # The run's own latest weights will do in place of its first, unless a reference needs those.
    is_own = new.get("trained_digest", 0) == old.get("trained_digest") and not new["has_reference"]
    # A new release of transformers may spell the same model's settings in another way.
    upgraded = old.get("versions") != new.get("versions")
    unsure = [key for key in keys if key.endswith("#") or (upgraded and key.startswith("model."))]
    for key in sorted(keys, key=lambda key: key not in _MEANING):
        if key in unsure or (is_own and key in START):
            continue
        if meaning := _MEANING.get(key.rpartition(".")[2]):
            whose = f" in {key.rpartition('.')[0]}" * ("." in key)
            raise ValueError(f"The run in {path} was made{whose} with {meaning}.")
        raise ValueError(
            f"The run in {path} has {key}={old.get(key)}, not {new.get(key)}. Resume with the "
            f"same settings, or start a new run from {path / 'model'}."
        )
    if moved:
        logger.warning(f"{path} {moved}")
    if unsure:
        logger.warning(
            f"Since {path} was last trained, these have changed: "
            f"{', '.join(key.removesuffix('#') for key in unsure)}. The run goes on with them as "
            "they are now. If that changes what is learned, put them back or start a new run."
        )
    if new.get("adapter_digest") and new["has_reference"] and "adapter_digest" not in old:
        logger.warning(
            f"{path} does not record which adapters it started from. The KL term is now measured "
            "from this policy's, so these must be the starting adapters and not the trained ones."
        )
    return {key: saved[key] for key in START if key in saved}


def _change_of_hardware(old: Mapping[str, Any], new: Mapping[str, Any]) -> str | None:
    """What to tell the user, if a run goes on on another kind of device."""
    was, now = old.get("hardware"), new["hardware"]
    if was is None:  # Format 1 names the device, but does not say what that could do.
        was, now = (str(each.get("device")).partition(":")[0] for each in (old, new))
    if was == now:
        return None
    changed = [key for key in ("importance_cap", "precision") if old.get(key) != new.get(key)]
    return (
        f"was last trained on {was}, and now on {now}, where rounding and random numbers differ."
        + "".join(f" {key} was {old.get(key)}, and is now {new.get(key)}." for key in changed)
    )


def _is_rounded_base(old: Mapping[str, Any], new: Mapping[str, Any], path: Path) -> bool:
    """Whether the base under adapters is the first one, with 16 bits either then or now."""
    rounded = new["rounded_digest"]
    if "rounded_digest" in old:
        return old["rounded_digest"] == rounded in (old["model_digest"], new["model_digest"])
    # Format 1 held every base in float32, and its digest cannot be made from 16 bits.
    same = all(old.get(key) == new[key] for key in ("model", "precision"))
    if taken := same and new["model_digest"] == rounded and new["device"] != "cpu":
        logger.warning(
            f"The base model is now held in bfloat16, so it cannot be checked against the one that "
            f"{path} began with. To have it checked, load it with dtype='float32' and "
            "autocast=torch.bfloat16."
        )
    return taken


def _follows_hardware(key: str, old: Mapping[str, Any], new: Mapping[str, Any]) -> bool:
    """Whether a difference between two records comes from what each device computes in."""
    name = key.rpartition(".")[2]
    if name in ("model_digest", "frozen_digest"):  # The same weights may be held in 16 bits.
        rounded = key.removesuffix(name) + "rounded_digest"
        return old.get(rounded) == new[rounded]
    if name == "importance_cap":  # The trainer sets it in 16-bit arithmetic.
        return {old[key], new[key]} == {None, 2.0} and old["precision"] != new["precision"]
    return name in ("precision", "autocast")


def precision(policy: Trainable) -> str:
    return str(policy.autocast or next(policy.model.parameters()).dtype).removeprefix("torch.")


def of_start(policy: Trainable | RewardModel) -> dict[str, Any]:
    """Digests of a policy's weights. New adapters are random, but change nothing, and have none."""
    weights = dict(policy.model.named_parameters())
    adapters = {name: weight for name, weight in weights.items() if "lora_" in name}
    zeros = [ranks.whole(w) for n, w in adapters.items() if "lora_B" in n or "embedding_A" in n]
    frozen = [weight for weight in weights.values() if not weight.requires_grad]
    base = [weight for name, weight in weights.items() if name not in adapters]
    whole = _digest(base)
    return {
        "model_digest": whole,
        "rounded_digest": _digest(ranks.whole(weight).bfloat16() for weight in base),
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
        "hardware": policy.device.type + " with bfloat16" * devices.has_bfloat16(policy.device),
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
    names = [name for name, weight in model.named_parameters() if weight.requires_grad]
    mark = rows_digest([names, _digest([sample])])  # A checkpoint knows the weights by name.
    details |= settings_of(template_args=policy.format.template.arguments)
    details["stop_ids"] = sorted(policy.format.stop_ids)
    details["inline_tools"] = policy.format.inline_tools
    return details | {"input_mode": policy.input_mode, "trained_digest": mark}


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

    The user's own code and objects may hold a counter or an API key as well as settings. So they
    are recorded as digests, under names that end in ``#``, and a change gets only a warning.
    """
    pairs = (pair for name, thing in things.items() for pair in _settings(thing, name, False))
    return {key: value for key, value in pairs if "." in key or value != "given"}


def _settings(thing: Any, name: str, theirs: bool) -> Iterator[tuple[str, Any]]:
    parts: Mapping[Any, Any] = {}
    value: Any = "given"  # All that is recorded of an object itself, as opposed to None.
    ours: list[str] | None = None  # Which of an object's parts are settings of workbench.
    if isinstance(thing, str | int | float | np.number | np.bool_ | None):
        value = thing.item() if isinstance(thing, np.generic) else thing
    elif isinstance(thing, set | frozenset):
        value = sorted(map(str, thing))
    elif isinstance(thing, TransformersWrapper | RewardModel):  # A model that stands still.
        parts = _helpers[thing] = _helpers.get(thing) or of_start(thing)
    elif isinstance(thing, Mapping | list | tuple):
        if len(thing) <= 200:  # Anything longer is data.
            parts = thing if isinstance(thing, Mapping) else dict(enumerate(thing))
    elif isinstance(thing, partial):
        parts, ours = {"function": thing.func, **dict(enumerate(thing.args)), **thing.keywords}, []
    elif inspect.isroutine(thing) or inspect.isclass(thing):
        with suppress(OSError, TypeError):
            if not _is_ours(thing):
                yield f"{name}.code#", rows_digest([inspect.getsource(thing)])[:16]
    else:
        makers = [vars(cls).get("__init__") for cls in type(thing).__mro__]
        keys = {f: inspect.signature(f).parameters for f in makers if inspect.isfunction(f)}
        ours = [key for maker in keys if _is_ours(maker) for key in keys[maker]]
        # An object that restores its own state may hold there what its constructor was given.
        restores = not _is_ours(getattr(type(thing), "state_dict", _is_ours))
        names = ours if restores else [key for each in keys.values() for key in each]
        parts = {key: getattr(thing, key, None) for key in names if key in dir(thing)}
    yield (f"{name}#", rows_digest([value])[:16]) if theirs else (name, value)
    for key, part in parts.items() if name.count(".") < 5 else ():
        if key not in _INCIDENTAL and isinstance(key, str | int):
            is_theirs = theirs or (ours is not None and key not in ours)
            yield from _settings(part, f"{name}.{key}", is_theirs)


def _is_ours(code: Any) -> bool:
    return str(getattr(code, "__module__", "")).startswith("workbench.")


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
        digest.update(json.dumps(row, default=plain, skipkeys=True).encode())
    return digest.hexdigest()
