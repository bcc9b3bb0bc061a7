"""Checkpoints: JSON and safetensors in a folder that appears whole. See docs/runs.md."""

import base64
import json
import warnings
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn

from workbench._base import files, random_state
from workbench.buffers import codec
from workbench.distributed import ranks
from workbench.distributed.ranks import on_first_rank
from workbench.runs import owned
from workbench.runs.state import Parts, map_leaves, restore, split

FORMAT = 2
SAVED = "saved.json"


def folder_of(run_folder: Path, step: int) -> Path:
    return run_folder / "checkpoints" / f"step-{step:06d}"


def steps_in(run_folder: Path) -> list[int]:
    """The steps that have a checkpoint. A copy under another name does not count."""
    steps = []
    for path in run_folder.glob("checkpoints/step-*/state.json"):
        number = path.parent.name.removeprefix("step-")
        if number.isdecimal() and path.parent == folder_of(run_folder, step := int(number)):
            with suppress(ValueError):  # A damaged checkpoint counts, so that resuming names it.
                if files.read_json(path).get("step") != step and not owned.has_changed(path):
                    continue
            steps.append(step)
    return sorted(steps)


def kept(run_folder: Path) -> dict[str, Any]:
    """The step of the latest ``checkpoint``, how many to ``keep``, and the ``best`` one."""
    return files.read_json(run_folder / SAVED) if (run_folder / SAVED).is_file() else {}


def save(folder: Path, record: dict[str, Any], state: Any) -> None:
    """Write a checkpoint. Every rank makes this call, and writes its part of sharded tensors."""
    parts = split(state)

    def finish() -> None:
        for number, buffer in enumerate(parts.buffers.values()):
            buffer.save(draft / f"buffer-{number}")
        names = sorted(path.name for path in draft.glob("*.safetensors"))
        contents = {"format": FORMAT, "files": names, "buffers": list(parts.buffers)}
        files.write_text(draft / "state.json", json.dumps(contents | record | encode(parts)))
        unfinished.close()

    with ExitStack() as unfinished:
        draft = on_first_rank(unfinished.enter_context, owned.publishing(folder))
        _write_tensors(parts.tensors, draft)
        on_first_rank(finish)


def encode(parts: Parts) -> dict[str, Any]:
    """A state's plain values as JSON. Raises if one of them cannot be saved."""
    raw = bytearray()

    def check(path: str, leaf: Any) -> None:
        try:
            codec.encode(leaf, bytearray())
        except TypeError as error:
            raise TypeError(
                f"In the state at {path!r}, {error}. Let state_dict return modules, optimisers, "
                "replay buffers, tensors and plain values."
            ) from None

    map_leaves(check, parts.outline)
    return {"state": codec.encode(parts.outline, raw), "bytes": base64.b64encode(raw).decode()}


def read_record(folder: Path) -> dict[str, Any]:
    """A checkpoint's ``state.json``, once it is known that the checkpoint's files are whole."""
    record = files.read_json(folder / "state.json", newest=FORMAT)
    if "files" not in record or record["format"] != 1 or (folder / owned.LIST).exists():
        owned.verify(folder)
    # The reader takes whatever files it finds, and would leave a lost one's part as it was.
    if (found := sorted(path.name for path in folder.glob("*.safetensors"))) != record["files"]:
        raise ValueError(
            f"{folder} should hold {record['files']}, but has {found}. Restore it from a copy."
        )
    return record


def load(folder: Path, record: dict[str, Any], live: Any) -> None:
    """Restore the live objects of a state.

    Each rank reads only its own part of each tensor, however many ranks wrote them.
    """
    import torch.distributed.checkpoint as dcp

    reader, parts = dcp.HuggingFaceStorageReader(str(folder)), split(live)
    try:
        stored: Any = reader.read_metadata().state_dict_metadata
        if record["format"] == 1:
            outline, paths, buffers = _from_format_1(folder, record, list(stored), live)
        else:
            outline = codec.decode(record["state"], base64.b64decode(record["bytes"]))
            paths = {name: name for name in stored}
            buffers = {path: folder / f"buffer-{n}" for n, path in enumerate(record["buffers"])}
        places = _places(parts)
        tensors = {name: _room(paths[name], stored[name], places) for name in stored}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            dcp.load(tensors, storage_reader=reader, no_dist=True)
    except (SafetensorError, dcp.CheckpointException) as error:
        raise ValueError(f"{folder} is damaged ({_why(error)}). Restore it from a copy.") from None
    leaves = {paths[name]: tensor for name, tensor in tensors.items()} | buffers
    restore(live, map_leaves(leaves.get, outline))


def _places(parts: Parts) -> dict[str, Tensor]:
    """The live weights by their paths, and for each optimiser, the weight of each of its states."""
    places: dict[str, Tensor] = {}
    modules = tuple(f"{path}/" for path, live in parts.live.items() if isinstance(live, nn.Module))
    for path, tensor in parts.tensors.items():
        if isinstance(tensor, nn.Parameter) or path.startswith(modules):
            places[path] = tensor.detach()
    for path, live in parts.live.items():
        if isinstance(live, torch.optim.Optimizer):
            weights = [weight for group in live.param_groups for weight in group["params"]]
            places |= {f"{path}/state/{n}": weight for n, weight in enumerate(weights)}
    return places


def _room(path: str, stored: Any, places: dict[str, Tensor]) -> Tensor:
    """Where to read a tensor to: straight into its weight, or else sharded as its weight is."""
    like, dtype = places.get(path, places.get(path.rpartition("/")[0])), stored.properties.dtype
    if like is None or like.shape != stored.size:
        return torch.zeros(stored.size, dtype=dtype)
    return like if path in places else torch.zeros_like(like, dtype=dtype)


def _write_tensors(tensors: dict[str, Tensor], folder: Path) -> None:
    """A safetensors file from each rank. torch's default writer would add a pickle."""
    tensors = {name: tensor.detach().contiguous() for name, tensor in tensors.items()}
    storages = set()
    for name, tensor in list(tensors.items()):
        if type(tensor) is not Tensor:
            continue
        if ranks.rank():  # What is not sharded is saved as rank 0 has it.
            del tensors[name]
        elif (storage := tensor.untyped_storage().data_ptr()) in storages:
            tensors[name] = tensor.clone()  # safetensors refuses tensors that share memory.
        else:
            storages.add(storage)
    if ranks.count() == 1:
        return save_file(tensors, folder / "tensors.safetensors")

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


def _from_format_1(
    folder: Path, record: dict[str, Any], names: list[str], live: Any
) -> tuple[Any, dict[str, str], dict[str, Path]]:
    """Format 1 held GRPO's state only. Returns its outline, and its tensors' and buffer's paths."""
    own = live["algorithm"].state_dict()
    weights, optimizer = own["weight"], own["optimizer"]
    if {name for name in names if name.startswith("weight/")} != {f"weight/{n}" for n in weights}:
        raise ValueError(f"{folder} trains other weights than this policy does.")
    numbers = {id(w): n for n, w in enumerate(optimizer.param_groups[0]["params"])}
    moments: dict[int, dict[str, None]] = {}
    paths = {name: f"algorithm/{name}" for name in names}
    for name in names:
        if name.startswith("optimizer/"):
            _, weight, key = name.split("/")
            moments.setdefault(number := numbers[id(weights[weight])], {})[key] = None
            paths[name] = f"algorithm/optimizer/state/{number}/{key}"
    outline = {
        "algorithm": {
            "weight": dict.fromkeys(weights),
            "optimizer": optimizer.state_dict() | {"state": moments},
            "buffer": None,
            "steps": record["step"],
            "policy_version": record["policy_version"],
        },
        "source": {"env": record["env"], "generator": random_state.from_text(record["sampler"])},
        "random": {key: record[key] for key in ("torch", "python", "numpy")},
    }
    return outline, paths, {"algorithm/buffer": folder} if (folder / "buffer.zip").exists() else {}


def _why(error: Any) -> str:
    failures = getattr(error, "failures", {0: (error, None)})
    return str(next(iter(failures.values()))[0])
