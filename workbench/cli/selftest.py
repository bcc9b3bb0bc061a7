"""``workbench selftest``."""

import platform
from importlib.metadata import version

from workbench.cli.options import DEFAULT_MODEL

_LINE = "| {:<24} | {:<9} | {:>7} | {:>7} | {:<7} |"


def selftest(device: str | None = None, model: str = DEFAULT_MODEL) -> int:
    """Check that this hardware samples, scores and trains as plain float32 on the CPU does.

    It prints a table to paste into a report, and exits with 1 if any row fails.

    Args:
        device: By default CUDA, then MPS, then the CPU.
        model: A hub id or a folder. It must also fit in the CPU's memory, about four times over.
    """
    import torch
    from transformers.utils import logging

    from workbench.training.selftest import SelfTest

    logging.disable_progress_bar()
    checks = SelfTest(model, device)
    libraries = (f"{name} {version(name)}" for name in ("transformers", "tensordict"))
    print(f"workbench {version('workbench')}, torch {torch.__version__}", *libraries, sep=", ")
    print(f"Python {platform.python_version()} on {platform.platform()}")
    named = getattr(torch.get_device_module(checks.device), "get_device_name", None)
    print(f"{model} on {checks.device}" + (f" ({named(checks.device)})" if named else ""))
    print()
    print(_LINE.format("Check", "Precision", "Gap", "Limit", "Result"))
    print(_LINE.format(*("-" * width for width in (24, 9, 7, 7, 7))))
    rows = []
    for row in checks:
        gap = "" if row.gap is None else f"{row.gap:.1e}"
        print(_LINE.format(row.name, row.precision, gap, f"{row.limit:g}", row.result), flush=True)
        rows.append(row)
    print()
    for row in rows:
        if row.note:
            print(f"- {row.name} ({row.precision}): {row.note}")
    failed, ran = (
        sum(row.result == "FAILED" for row in rows),
        sum(r.result != "skipped" for r in rows),
    )
    print(f"{failed} of {ran} checks FAILED." if failed else f"All {ran} checks passed.")
    return int(failed > 0)
