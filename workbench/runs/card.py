"""A model card, made from a run's own record."""

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import PureWindowsPath
from typing import Any, NamedTuple

import torch
from huggingface_hub import ModelCard, ModelCardData, try_to_load_from_cache
from torch import nn

from workbench._base import files
from workbench.runs.run import Run
from workbench.runs.sweeps import flat

# These describe the machine or the folder, and not the model.
_LEFT_OUT = (
    *("format", "path", "device", "threads", "token_budget"),
    *("checkpoint_every", "keep_checkpoints", "keep_best"),
)
_PAGE = """# {{ name }}

{{ origin }}
{% for note in notes %}
{{ note }}
{% endfor %}
## Use

```python
{{ usage }}
```

{{ accuracy }}

## Results

{{ results }}

## Settings

```json
{{ settings }}
```
"""
_START = """from transformers import {kind}, AutoTokenizer

path = {name!r}
tokenizer = AutoTokenizer.from_pretrained(path)
model = {kind}.from_pretrained(path)
"""


class Exported(NamedTuple):
    """What was written. ``gap`` is how far its scores of a text are from the run's model's."""

    name: str
    step: int | None
    dtype: torch.dtype
    gap: float
    model: nn.Module
    tokenizer: Any
    notes: list[str]


def make(run: Run, config: Mapping[str, Any], exported: Exported) -> ModelCard:
    """The card names local files without their folders, and quotes none of the run's data."""
    generates, base = hasattr(exported.model, "generate"), config.get("model")
    flags = config.get("command", {}).get("flags", {})
    settings = flat(config) | {key: flags[key] for key in ("data", "eval") if flags.get(key)}
    for key in settings.keys() & {"model", "teacher", "data", "eval"}:
        settings[key] = _public(settings[key])
    settings = {k: v for k, v in settings.items() if k not in _LEFT_OUT and "_digest" not in k}
    origin = "This is " + ("a language model" if generates else "a reward model")
    origin += f", trained from {_code(settings['model'])}" if base else ", trained"
    origin += f" with the objective {_code(config['objective'])}" if "objective" in config else ""
    origin += " in workbench. "
    if exported.step:
        origin += f"It is step {exported.step} of {len(run.metrics)}. "
    origin += "Its adapters are merged in. " * bool(config.get("lora"))
    notes = list(exported.notes)
    if config.get("details", {}).get("inline_tools"):
        notes.append("It was trained with tools, calls and results written as ordinary messages.")
    if flags.get("examples"):
        notes.append(
            "It was trained and tested with solved examples as the first turns of each "
            "conversation. The code below leaves them out, so add them after the system message."
        )
    metadata = ModelCardData(
        base_model=base if _is_on_hub(base) else None,
        library_name="transformers",
        pipeline_tag="text-generation" if generates else "text-classification",
        tags=["workbench"],
    )
    return ModelCard.from_template(
        metadata,
        template_str="---\n{{ card_data }}\n---\n\n" + _PAGE,
        name=_code(exported.name),
        origin=origin + "The licence of the model that it started from applies.",
        notes=notes,
        usage=_usage(config, exported, generates),
        accuracy=f"The weights are {str(exported.dtype).removeprefix('torch.')}. On a test "
        f"sentence, computed in float32, {'their log-probs are' if generates else 'the score is'} "
        f"within {exported.gap:.1g} of those of the run's own model.",
        results=_results(run, exported.step),
        settings=json.dumps(files.finite(settings), indent=2, default=str),
    )


def template_args(config: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that the run gave to the chat template, as far as it has recorded them."""
    recorded = ((*key.split(".", 1), value) for key, value in config.get("details", {}).items())
    return {each[1]: each[-1] for each in recorded if each[0] == "template_args" and len(each) > 2}


def _usage(config: Mapping[str, Any], exported: Exported, generates: bool) -> str:
    kind = "AutoModelForCausalLM" if generates else "AutoModelForSequenceClassification"
    lines = [_START.format(kind=kind, name=exported.name)]
    is_text = config.get("details", {}).get("input_mode") == "text"
    if is_text or not exported.tokenizer.chat_template:
        lines.append('inputs = tokenizer("What is 12 + 30?", return_tensors="pt")')
    else:
        turns = [("system", config.get("system")), ("user", "What is 12 + 30?")]
        turns += [("assistant", "42")] * (not generates)
        messages = (f"    {{'role': {r!r}, 'content': {text!r}}}," for r, text in turns if text)
        options = {"add_generation_prompt": generates, "return_tensors": "pt"}
        lines += ["messages = [", *messages, "]", f"options = {options | template_args(config)!r}"]
        lines.append("inputs = tokenizer.apply_chat_template(messages, **options)")
    if not generates:
        return "\n".join([*lines, "print(model(**inputs).logits.item())"])
    limit = config.get("max_new_tokens", 64)
    lines.append(f"tokens = model.generate(**inputs, max_new_tokens={limit!r})")
    return "\n".join([*lines, "print(tokenizer.decode(tokens[0]))"])


def _results(run: Run, step: int | None) -> str:
    """Only figures of this very model count, and not those of a later step."""
    rows, key = [], run.held_out_metric
    if key is not None:
        first = run.summary.get("before") or {}
        own = run.summary.get("after") if step == len(run.metrics) else None
        if not own and step in run.measured(key):
            own = {key.removeprefix("eval/"): run.measured(key)[step]}
        for name in dict.fromkeys([*first, *(own or ())]):
            ends = [(figures or {}).get(name) for figures in (first, own)]
            is_bound = name in ("low", "high", "pair_low", "pair_high")
            if not is_bound and any(isinstance(end, int | float) for end in ends):
                rows.append([f"Held-out {_code(name)}", _figure(first, name), _figure(own, name)])
    for name in ("reward", "teacher_kl", "loss"):
        if name != key and (curve := run.measured(name)):
            cells = [_figure({name: curve.get(at)}, name) for at in (1, step or 0)]
            rows.append([f"Training {_code(name)}, on one step's batch", *cells])
            break
    if not rows:
        return "The run recorded none."
    table = [["Figure", "At the start", "This model"], ["---"] * 3, *rows]
    text = "\n".join("| " + " | ".join(c.replace("|", r"\|") for c in row) + " |" for row in table)
    if step is not None and step == run.best_step:
        text += "\n\nThis step had the run's best held-out result, which is therefore optimistic."
    return text + "\n\nThe run had no held-out evaluation." * (key is None)


def _figure(figures: Mapping[str, Any] | None, name: str) -> str:
    if not figures or not isinstance(value := figures.get(name), int | float):
        return "not measured"
    if not name.endswith("accuracy"):
        return f"{value:,}" if isinstance(value, int) else f"{value:.4g}"
    low, high = (figures.get(name.removesuffix("accuracy") + end) for end in ("low", "high"))
    if isinstance(low, float) and isinstance(high, float):
        return f"{value:.1%} (95% interval: {low:.1%} to {high:.1%})"
    return f"{value:.1%}"


def _is_on_hub(name: Any) -> bool:
    """A relative folder looks like a hub id, so the id has to be in the hub's cache."""
    with suppress(ValueError):
        return (
            isinstance(name, str)
            and not os.path.exists(name)
            and isinstance(try_to_load_from_cache(name, "config.json"), str)
        )
    return False


def _public(name: Any) -> Any:
    """A hub id as it is, and of a path only the end."""
    if not isinstance(name, str) or re.fullmatch(r"\w[\w.-]*/[\w.-]+", name):
        return name
    path = PureWindowsPath(name)  # This reads both kinds of slash.
    return f"{path.parent.name}/model" if path.name == "model" else path.name


def _code(value: Any) -> str:
    """Text that Markdown shows as it is, on one line."""
    text = " ".join(str(value).split()).encode(errors="backslashreplace").decode()
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text or not text else f"`{text}`"
