"""Folders that workbench writes into but the user owns.

Each has a file ``SHA256SUMS`` that lists what workbench wrote there. Only those files are ever
replaced or removed, and the list shows whether they are still whole.
"""

import hashlib
import itertools
import logging
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from workbench._base import files

LIST = "SHA256SUMS"
_CARD = "README.md"  # peft writes a blank model card, which the user may replace or delete.


@contextmanager
def publishing(folder: Path) -> Iterator[Path]:
    """Yields a draft folder to fill. Its files move into ``folder`` once all are on the disk."""
    inside = folder.is_dir()
    draft = folder / ".partial" if inside else folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        yield draft
        written = [path for path in draft.rglob("*") if path.is_file()]
        for path in written:
            with path.open("r+b") as file:
                os.fsync(file.fileno())
        adopt(draft, written)
        if inside:
            _merge(draft, folder)
        else:
            _set_aside(folder)
            draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def adopt(folder: Path, paths: Iterable[Path]) -> None:
    """List these files as the ones that workbench wrote."""
    _write_list(folder, {(path.relative_to(folder).as_posix(), _digest(path)) for path in paths})


def is_complete(folder: Path) -> bool:
    """Whether all listed files are there. A name that is listed twice is still being replaced."""
    listed = _read_list(folder)
    there = {name for name, _ in listed if name == _CARD or (folder / name).is_file()}
    return 0 < len(there) == len(listed)


def has_changed(path: Path) -> bool:
    """Whether a file is listed, with another digest than it has."""
    listed = dict(_read_list(path.parent))
    return path.name in listed and listed[path.name] != _digest(path)


def verify(folder: Path) -> None:
    """Raise unless each listed file is as it was written."""
    for name, digest in sorted(_read_list(folder)) or [(LIST, "")]:
        if _digest(folder / name) != digest:
            how = "has changed since it was written" if (folder / name).exists() else "is missing"
            raise ValueError(f"{folder} is damaged: {name} {how}. Restore it from a copy.")


def remove(folder: Path) -> None:
    """Remove the listed files that nobody has edited, and the folders that this leaves empty."""
    paths = [folder / name for name in _in_order(_read_list(folder))]
    for path in [*paths, folder / LIST] if not folder.is_symlink() else ():
        if path.suffix == ".safetensors" or not has_changed(path):  # Tensors are slow to check.
            path.unlink(missing_ok=True)
    for parent in [*sorted({path.parent for path in paths}, reverse=True), folder]:
        with suppress(OSError):
            parent.rmdir()


def _merge(draft: Path, folder: Path) -> None:
    old, new = _read_list(folder), _read_list(draft)
    _write_list(folder, old | new)  # After a kill, a file of either version is known to be ours.
    ours = {name for name in dict(old | new) if (name, _digest(folder / name)) in old | new}
    for name in _in_order(new):
        if name not in ours:
            if name == _CARD and (folder / name).exists():
                continue
            _set_aside(folder / name)
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (draft / name).replace(folder / name)
    for name in ours - dict(new).keys():
        (folder / name).unlink()
    _write_list(folder, new)


def _in_order(entries: set[tuple[str, str | None]]) -> list[str]:
    """A folder counts as a checkpoint while it has a state.json, so that file comes last."""
    return sorted(dict(entries), key=lambda name: name == "state.json")


def _set_aside(path: Path) -> None:
    if os.path.lexists(path):
        names = (path.with_name(f"{path.name}.yours-{n}") for n in itertools.count(1))
        kept = path.rename(next(name for name in names if not os.path.lexists(name)))
        logging.getLogger("workbench").warning(
            f"{path} is not as workbench wrote it, so it has been kept as {kept.name}."
        )


def _digest(path: Path) -> str | None:
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _read_list(folder: Path) -> set[tuple[str, str | None]]:
    """Names and digests. A name that would lead out of the folder is passed over."""
    if not (folder / LIST).is_file():
        return set()
    lines = (folder / LIST).read_text("utf-8", "replace").splitlines()
    entries = [(Path(line[66:]), line[:64]) for line in lines if line[66:].isprintable()]
    return {
        (name.as_posix(), digest)
        for name, digest in entries
        if name.parts and not name.is_absolute() and ".." not in name.parts
    }


def _write_list(folder: Path, entries: set[tuple[str, str | None]]) -> None:
    files.write_text(folder / LIST, "".join(f"{d}  {name}\n" for name, d in sorted(entries)))
