"""``workbench export``."""

from pathlib import Path
from typing import Literal

from tyro.conf import Positional


def export(
    run: Positional[Path],
    out: Path,
    step: int | Literal["best"] | None = None,
    dtype: Literal["float32", "bfloat16", "float16"] = "float32",
    base: str | None = None,
    force: bool = False,
) -> None:
    """Write a run's whole model, adapters merged, with its tokenizer and a model card.

    Args:
        run: The run's folder.
        out: A new or empty folder. Nothing is ever overwritten.
        step: The step of a kept checkpoint, or 'best'. By default the latest model.
        dtype: 16 bits halve the size, and round the weights.
        base: Where the base model of the run's adapters is, if it has moved.
        force: Merge the adapters even if their base is not the one that the run recorded.
    """
    from workbench.runs import export

    folder = export.export(run, out, step=step, dtype=dtype, base=base, force=force)
    print(f"Model  {folder}\nCard   {folder / 'README.md'}")
