"""Describe the public API in lines of text, and find what a later description has broken.

A line is a name, then a tab and one of: a signature, ``attribute``, ``read-only``, or a value that
must stay. ``Reward < RewardTerm`` says that a class has a base, whose lines then hold for it too.
"""

import ast
import dataclasses
import inspect
import io
import os
import re
import runpy
import sys
from contextlib import redirect_stdout, suppress
from functools import cached_property
from unittest import mock

import torch

import workbench as wb
from tests.released import programs, stored

PROTOCOL = ("__call__", "__len__", "__iter__", "__getitem__", "__setitem__", "__add__")
PROTOCOL += ("__enter__", "__exit__", "_repr_html_", "_reset", "_step")
HOOKS = {"_reset", "_step"}  # For users' subclasses of EnvBase.
# Whose keywords a `**options` takes. If it gives way to named parameters, they must all be there.
FORWARDS = {
    "GRPOTrainer": ["Settings"],
    "AsyncGRPOTrainer": ["GRPOTrainer", "Settings"],
    "TransformersWrapper": ["ChatPolicy"],
    "TransformersWrapper.from_pretrained": ["TransformersWrapper", "ChatPolicy"],
    "vLLMWrapper": ["ChatPolicy"],
    "PPOLoss": ["A2CLoss"],
    "CQLLoss": ["SACLoss"],
    "REDQLoss": ["SACLoss"],
}


class Source(str):
    __repr__ = str.__str__


def signature(function, bound=False):
    """Without annotations, and with each default as source text that holds no address."""
    parameters = []
    for parameter in list(inspect.signature(function).parameters.values())[bound:]:
        default = parameter.default
        if default is not parameter.empty:
            text = getattr(default, "__name__", None) or repr(default)
            default = Source(re.sub(r"^<(\w+).*>$", r"\1", text))
        parameters.append(parameter.replace(annotation=parameter.empty, default=default))
    return str(inspect.Signature(parameters))


def is_ours(value):
    return (getattr(value, "__module__", None) or "").partition(".")[0] == "workbench"


def members(cls, instance=None):
    """The public members that the package gives a class, or an instance of it."""
    found = {name: "attribute" for name in getattr(instance, "__dict__", ()) if name[0] != "_"}
    if isinstance(instance, torch.nn.Module):
        found |= {name: "attribute" for name, _ in instance.named_children()}
    for owner in filter(is_ours, reversed(cls.__mro__)):
        for name, value in vars(owner).items():
            if name[0] == "_" and name not in PROTOCOL:
                continue
            if name in HOOKS and cls is not wb.EnvBase:
                continue
            function = getattr(value, "__func__", value)
            if isinstance(value, property):
                if is_ours(value.fget) or not inspect.isfunction(value.fget):
                    found[name] = "attribute" if value.fset else "read-only"
            elif inspect.isfunction(function):
                if is_ours(function):
                    found[name] = signature(function, not isinstance(value, staticmethod))
            elif isinstance(value, cached_property) or not callable(function):
                found.setdefault(name, "attribute")
    if dataclasses.is_dataclass(cls):
        kind = "read-only" if cls.__dataclass_params__.frozen else "attribute"
        found |= {field.name: kind for field in dataclasses.fields(cls) if field.name[0] != "_"}
    for base in cls.__mro__:  # What these two declare is for the buffer to call.
        if base.__name__ in ("Sampler", "Storage"):
            found = {name: text for name, text in found.items() if not hasattr(base, name)}
    return found


def names(instances):
    public = {name: getattr(wb, name) for name in wb.__all__}
    classes = [value for value in public.values() if inspect.isclass(value)]
    lines = {}
    for name, value in public.items():
        if inspect.ismodule(value):
            lines |= {f"{name}.{each}": signature(getattr(value, each)) for each in value.__all__}
            continue
        lines[name] = "read-only"
        with suppress(ValueError):  # An exception has no signature.
            lines[name] = signature(value)
        if inspect.isclass(value):
            for base in value.__mro__[1:]:
                if base in classes or base is torch.nn.Module or issubclass(base, Exception):
                    lines[f"{name} < {base.__name__}"] = ""
            own = members(value, next((x for x in instances if type(x) is value), None))
            lines |= {f"{name}.{member}": text for member, text in sorted(own.items())}
    return lines


def help_text(*command):
    with (
        mock.patch.object(sys, "argv", ["workbench", *command, "--help"]),
        mock.patch.dict(os.environ, COLUMNS="120", NO_COLOR="1"),  # A wider page has columns.
        redirect_stdout(io.TextIOWrapper(io.BytesIO(), "utf-8")) as output,
        suppress(SystemExit),
    ):
        runpy.run_module("workbench", run_name="__main__")
    output.seek(0)
    return output.read().replace("│", "")


def commands():
    """What ``--help`` shows, so that it does not matter how the command line is built."""
    lines = {}
    for command in re.search(r"\{([\w,-]+)\}", help_text())[1].split(","):
        lines[f"workbench {command}"], position = "", 0
        entry = r"(?ms)^ (--\w[\w-]*|(?:[A-Z]+|\[\S+\])(?=  ))(.*?)(?=^ ?\S)"
        entries = re.findall(entry, help_text(command))
        for flag, text in entries:
            if not flag.startswith("--"):
                flag = f"argument {(position := position + 1)}"
            default = re.search(r"\((default: .*|required)\)", " ".join(text.split()))
            lines[f"workbench {command} {flag}"] = default[1] if default else ""
            choices = re.match(r" \{([\w,]+)\}(?!\S)", text)
            for choice in choices[1].split(",") if choices else ():
                lines[f"workbench {command} {flag} {choice}"] = ""
    return lines


def keys(label, batch):
    lines = {}
    for key in batch.keys(True, True, is_leaf=lambda kind: kind.__name__ != "TensorDict"):
        value, text = batch.get(key), ""
        if isinstance(value, torch.Tensor):
            text = f"{value.dtype} {list(value.shape[batch.ndim :])}"
        lines[f"{label}[{key!r}]"] = text
    return dict(sorted(lines.items()))


def describe():
    """Today's API, as a dict from each name to its text."""
    trainer = programs.seeded_trainer("evaluation", 0, kl=0.1, max_age=1)
    policy, env, run = trainer.policy, trainer.env, trainer.train(2, progress=False)
    rollout = programs.make_env(user=programs.ask_again, max_turns=2).rollout(policy=policy)
    evaluation = wb.evaluate(policy, env, programs.HELD_OUT)
    buffers = [make() for make in stored.BUFFERS.values()]
    envs = [make() for name, make in stored.ENVS.items() if name not in ("parallel", "ray")]
    lines = names(
        [
            *(trainer, trainer.loss, trainer.settings, run, evaluation, wb.SFTLoss(policy)),
            *(policy, policy.format, wb.History("Hi"), env, env.base_env, *env.transforms),
            *(part for buffer in buffers for part in (buffer, buffer.storage, buffer.sampler)),
            *(part for each in envs for part in (each, *getattr(each, "transforms", ()))),
            wb.Collector(envs[0], frames_per_batch=2),
        ]
    )
    results = {  # Their classes have no public name.
        "largest_number()": wb.largest_number(2, 2),
        "Evaluation.compare()": evaluation.compare(evaluation),
        "show()": wb.show(rollout, display=False),
        "check()": wb.check(policy),
    }
    for label, result in results.items():
        lines |= {f"{label}.{n}": text for n, text in members(type(result), result).items()}
    lines |= commands() | keys("rollout", rollout) | keys("episodes", wb.episodes(rollout))
    lines |= keys("Run.rollout()", run.rollout(1))
    tables = {"metrics": run.metrics[-1], "config": run.config, "summary": run.summary}
    lines |= {f"{label}[{key!r}]": "" for label, table in tables.items() for key in table}
    return inherited(lines) | lines


def inherited(lines):
    """The members that classes have from their public bases. A nearer base comes first."""
    found = {}
    for cls, base in (name.split(" < ") for name in lines if " < " in name):
        for name, text in lines.items():
            if name.startswith(f"{base}.") and name.split(".")[1] not in HOOKS:
                found.setdefault(cls + name.removeprefix(base), text)
    return found


def to_text(lines):
    implied = inherited(lines)
    kept = (f"{name}\t{text}" for name, text in lines.items() if implied.get(name) != text)
    return "".join(f"{line.rstrip()}\n" for line in kept)


def from_text(text):
    lines = dict(line.partition("\t")[::2] for line in text.splitlines())
    return inherited(lines) | lines


def parameters(text):
    """A signature as (name, kind, default) triples, with None where there is no default."""
    given = ast.parse(f"def f{text}: pass").body[0].args
    ordered = [(a.arg, "position") for a in given.posonlyargs]
    ordered += [(a.arg, "either") for a in given.args]
    named = ordered + [(a.arg, "keyword") for a in given.kwonlyargs]
    defaults = [None] * (len(ordered) - len(given.defaults)) + given.defaults + given.kw_defaults
    triples = [(*each, d and ast.unparse(d)) for each, d in zip(named, defaults, strict=True)]
    stars = [("*", given.vararg), ("**", given.kwarg)]
    return triples + [(star, star, "()") for star, present in stars if present]


def accepts_every_call(old, new, forwarded):
    """Whether each call that fits ``old`` fits ``new``, and means the same."""
    old, new = parameters(old), parameters(new)
    now = {name: (index, kind, default) for index, (name, kind, default) in enumerate(new)}
    added = now.keys() - {name for name, _, _ in old}
    for index, (name, kind, default) in enumerate(old):
        if name == "**" and name not in now:
            if not added or not forwarded <= now.keys():
                return False
            continue
        if name not in now:
            return False
        new_index, new_kind, new_default = now[name]
        moved = kind in ("position", "either") and new_index != index
        if moved or new_kind not in (kind, "either") or default not in (None, new_default):
            return False
    steals_from_star = any(name == "*" for name, _, _ in old)
    return not any(now[n][2] is None or (steals_from_star and now[n][1] == "either") for n in added)


def breaks(released, today):
    """A sentence for each released line that no longer holds."""
    found = []
    for name, old in released.items():
        new = today.get(name)
        if new is None:
            found.append(f"{name} is gone")
            continue
        if old.startswith("(") and new.startswith("("):
            takers = (parameters(released[taker]) for taker in FORWARDS.get(name, ()))
            forwarded = {n for taker in takers for n, _, default in taker if default and n != "**"}
            holds = accepts_every_call(old, new, forwarded)
        else:
            holds = old in ("", new) or (old, new) == ("read-only", "attribute")
            holds |= old == "required" and new.startswith("default: ")
        if not holds:
            found.append(f"{name} was {old}, and is {new}")
    return found
