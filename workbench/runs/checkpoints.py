"""Checkpoints: JSON and safetensors in a folder that appears whole. See docs/runs.md."""

import shutil
import warnings
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import nn

from workbench._base import files
from workbench.buffers.replay_buffer import ReplayBuffer
from workbench.distributed import ranks
from workbench.distributed.ranks import on_first_rank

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
    if on_first_rank(folder.exists):
        return
    tensors = {}
    for name, weight in _trained(model).items():
        tensors[f"weight/{name}"] = weight.detach().contiguous()
        for key, value in optimizer.state.get(weight, {}).items():
            tensors[f"optimizer/{name}/{key}"] = value.contiguous()

    def finish() -> None:
        parts = sorted(path.name for path in draft.glob("*.safetensors"))
        files.write_json(draft / "state.json", {"format": FORMAT, "files": parts, **state})
        if buffer is not None:
            buffer.save(draft)
        unfinished.close()
        for other in folder.parent.iterdir():
            if other != folder:
                shutil.rmtree(other, ignore_errors=True)

    with ExitStack() as unfinished:
        draft = on_first_rank(unfinished.enter_context, files.replacing(folder))
        if ranks.count() == 1:
            save_file(tensors, draft / "tensors.safetensors")
        else:
            _save_shards(tensors, draft)
        on_first_rank(finish)


def load(
    folder: Path, model: nn.Module, optimizer: torch.optim.Optimizer, buffer: ReplayBuffer | None
) -> dict[str, Any]:
    """Restore the weights, the optimiser and the buffer, and return the rest of the state.

    Each rank reads only its own part of each tensor, however many ranks wrote them.
    """
    import torch.distributed.checkpoint as dcp

    state = files.read_json(folder / "state.json", newest=FORMAT)
    # The reader takes whatever files it finds, and would leave a lost one's part as it was.
    if (found := sorted(path.name for path in folder.glob("*.safetensors"))) != state["files"]:
        raise ValueError(
            f"{folder} should hold {state['files']}, but has {found}. Restore it from a copy."
        )
    trained, reader = _trained(model), dcp.HuggingFaceStorageReader(str(folder))
    numbers = {id(w): n for n, w in enumerate(optimizer.param_groups[0]["params"])}
    tensors = {f"weight/{name}": weight.detach() for name, weight in trained.items()}
    moments: dict[int, dict[str, torch.Tensor]] = {}
    try:
        names = reader.read_metadata().state_dict_metadata.keys()
        if {name for name in names if name.startswith("weight/")} != tensors.keys():
            raise ValueError(f"{folder} trains other weights than this policy does.")
        for entry in sorted(names - tensors.keys()):
            _, name, key = entry.split("/")
            tensors[entry] = torch.zeros(()) if key == "step" else torch.zeros_like(trained[name])
            moments.setdefault(numbers[id(trained[name])], {})[key] = tensors[entry]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            dcp.load(tensors, storage_reader=reader, no_dist=True)
    except (SafetensorError, dcp.CheckpointException) as error:
        raise ValueError(f"{folder} is damaged ({_why(error)}). Restore it from a copy.") from None
    optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})
    if buffer is not None:
        buffer.load(folder)
    return state


def _save_shards(tensors: dict[str, torch.Tensor], folder: Path) -> None:
    """A safetensors file from each rank. torch's default writer would add a pickle."""
    import torch.distributed.checkpoint as dcp

    def check_folder() -> None:
        if not folder.is_dir():
            raise OSError(f"Rank {ranks.rank()} cannot see {folder}. Use a shared file system.")

    ranks.on_each_rank(check_folder)
    writer = dcp.HuggingFaceStorageWriter(str(folder), save_distributed=True)
    try:
        dcp.save(tensors, storage_writer=writer, process_group=ranks.group())
    except dcp.CheckpointException as error:
        raise ranks.shared(OSError(f"{folder} could not be written: {_why(error)}")) from None


def _why(error: Any) -> str:
    failures = getattr(error, "failures", {0: (error, None)})
    return str(next(iter(failures.values()))[0])


def _trained(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def _step(folder: Path) -> int:
    return int(folder.name.removeprefix("step-"))
