"""The save file: one ZIP archive that is replaced in a single step. See docs/buffers.md."""

import json
import os
import uuid
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from workbench.buffers.codec import decode, encode
from workbench.buffers.rows import Rows, name
from workbench.buffers.samplers import Sampler
from workbench.buffers.storage import Storage

FORMAT, VERSION, FILE = "workbench.ReplayBuffer", 1, "buffer.zip"
# Items are saved and loaded a part at a time, as they may not fit in memory.
PART_BYTES = 1 << 25


def save(folder: Path, storage: Storage, sampler: Sampler, rng: np.random.Generator) -> None:
    draft = folder / f"{FILE}.{uuid.uuid4().hex}.partial"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for stale in folder.glob(f"{FILE}.*.partial"):  # left by a process that was killed
            stale.unlink(missing_ok=True)
        with draft.open("wb") as file:
            with zipfile.ZipFile(file, "w") as archive:
                _write_archive(archive, storage, sampler, rng)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, folder / FILE)
    except OSError as error:
        raise OSError(
            error.errno,
            f"Could not save the buffer in {folder}: {error.strerror}. Any earlier save there is "
            "intact. Free some space or choose another folder.",
        ) from error
    finally:
        with suppress(OSError):
            draft.unlink()


def _write_archive(
    archive: zipfile.ZipFile, storage: Storage, sampler: Sampler, rng: np.random.Generator
) -> None:
    def write(stem: str, data: Any, raw: bytearray) -> None:
        archive.writestr(zipfile.ZipInfo(f"{stem}.json"), json.dumps(data))
        archive.writestr(zipfile.ZipInfo(f"{stem}.bin"), raw)

    step = max(1, PART_BYTES * len(storage) // max(storage.nbytes, 1))
    starts = range(storage.written - len(storage), storage.written, step)
    manifest = {
        "format": FORMAT,
        "version": VERSION,
        "capacity": storage.capacity,
        "written": storage.written,
        "parts": len(starts),
        "sampler": type(sampler).__name__,
        "generator": rng.bit_generator.state,
    }
    archive.writestr(zipfile.ZipInfo("manifest.json"), json.dumps(manifest, indent=1))
    raw = bytearray()
    write("sampler", encode(sampler.state(), raw), raw)
    for part, start in enumerate(starts):
        numbers = np.arange(start, min(start + step, storage.written), dtype=np.int64)
        rows, raw, columns = storage.read(numbers % storage.capacity), bytearray(), []
        for key, column in rows.columns.items():
            try:
                columns.append([key, encode(column, raw)])
            except TypeError as error:
                raise TypeError(
                    f"Under {name(key)}, {error}. Store it as tensors, text, lists or dicts."
                ) from error
        write(f"items/{part}", {"count": rows.count, "shape": rows.shape, "columns": columns}, raw)


def load(folder: Path, storage: Storage, sampler: Sampler) -> np.random.Generator:
    """Resets ``storage`` and ``sampler``, fills them from the save, and returns its generator."""
    path = folder if folder.is_file() else folder / FILE
    if not path.is_file():
        raise FileNotFoundError(f"There is no {FILE} in {folder}. Pass the folder given to save().")
    with path.open("rb") as file:
        with _reading(path):
            archive = zipfile.ZipFile(file)
            manifest = json.loads(archive.read("manifest.json"))
            if manifest["format"] != FORMAT:
                raise ValueError(f"its format is {manifest['format']!r}")
            newer = manifest["version"] > VERSION
        if newer:
            raise ValueError(
                f"{path} has format version {manifest['version']}, but this workbench reads "
                f"versions up to {VERSION}. Upgrade workbench."
            )
        with _reading(path):
            capacity, written, parts = (int(manifest[k]) for k in ("capacity", "written", "parts"))
            rng = np.random.Generator(np.random.PCG64(0))
            rng.bit_generator.state = manifest["generator"]
            state = None
            if manifest["sampler"] == type(sampler).__name__:
                state = decode(*_read(archive, "sampler"))
                sampler.configure(state)
        if capacity != storage.capacity:
            raise ValueError(
                f"{path} was saved with a capacity of {capacity}, but this buffer's is "
                f"{storage.capacity}. Load it into a storage of capacity {capacity}."
            )

        storage.reset()
        sampler.reset(capacity)
        storage.written = max(0, written - capacity)
        for part in range(parts):
            with _reading(path):
                rows = _rows(*_read(archive, f"items/{part}"))
            sampler.prepare(rows, storage.written)()
            storage.prepare(rows)()
    with _reading(path):
        if storage.written != written:
            raise ValueError("its items do not add up to the number in its manifest")
        if state is not None:
            sampler.restore(state)
    return rng


def _read(archive: zipfile.ZipFile, stem: str) -> tuple[Any, bytes]:
    return json.loads(archive.read(f"{stem}.json")), archive.read(f"{stem}.bin")


def _rows(part: dict[str, Any], raw: bytes) -> Rows:
    columns = {tuple(key): decode(column, raw) for key, column in part["columns"]}
    if not part["count"] or any(len(column) != part["count"] for column in columns.values()):
        raise ValueError("a column has the wrong number of items")
    return Rows(part["count"], tuple(part["shape"]), columns)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # damage shows as almost any error from zipfile, json or torch
        raise ValueError(
            f"{path} is cut off, damaged or not a saved buffer ({type(error).__name__}: {error}). "
            "Load another copy."
        ) from error
