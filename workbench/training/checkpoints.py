"""Checkpoints: JSON and safetensors in a folder that appears whole. See docs/runs.md."""

import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import nn

from workbench.buffers.replay_buffer import ReplayBuffer
from workbench.training import files

FORMAT = 1


def latest(run_folder: Path) -> Path | None:
    return max((run_folder / "checkpoints").glob("step-*"), key=_step, default=None)


def save(
    run_folder: Path,
    state: dict[str, Any],
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    buffer: ReplayBuffer | None,
) -> None:
    """Write the checkpoint of ``state["step"]``, then remove the earlier ones."""
    folder = run_folder / "checkpoints" / f"step-{state['step']:06d}"
    if folder.exists():
        return
    tensors = {}
    for name, weight in _trained(model).items():
        tensors[f"weight/{name}"] = weight.detach().contiguous()
        for key, value in optimizer.state.get(weight, {}).items():
            tensors[f"optimizer/{name}/{key}"] = value.contiguous()
    with files.replacing(folder) as draft:
        files.write_json(draft / "state.json", {"format": FORMAT, **state})
        save_file(tensors, draft / "tensors.safetensors")
        if buffer is not None:
            buffer.save(draft)
    for other in folder.parent.iterdir():
        if other != folder:
            shutil.rmtree(other, ignore_errors=True)


def load(
    folder: Path, model: nn.Module, optimizer: torch.optim.Optimizer, buffer: ReplayBuffer | None
) -> dict[str, Any]:
    """Restore the weights, the optimiser and the buffer, and return the rest of the state."""
    state = files.read_json(folder / "state.json", newest=FORMAT)
    trained = _trained(model)
    numbers = {id(w): n for n, w in enumerate(optimizer.param_groups[0]["params"])}
    moments: dict[int, dict[str, torch.Tensor]] = {}
    try:
        with safe_open(folder / "tensors.safetensors", "pt") as file, torch.no_grad():
            names = file.keys()
            if {n for n in names if n.startswith("weight/")} != {f"weight/{n}" for n in trained}:
                raise ValueError(f"{folder} trains other weights than this policy does.")
            for entry in names:
                kind, name, *key = entry.split("/")
                if kind == "weight":
                    trained[name].copy_(file.get_tensor(entry))
                else:
                    own = moments.setdefault(numbers[id(trained[name])], {})
                    own[key[0]] = file.get_tensor(entry).clone()
    except SafetensorError as error:
        raise ValueError(f"{folder} is damaged ({error}). Restore it from a copy.") from None
    optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})
    if buffer is not None:
        buffer.load(folder)
    return state


def _trained(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def _step(folder: Path) -> int:
    return int(folder.name.removeprefix("step-"))
