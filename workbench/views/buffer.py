"""A replay buffer at a glance: how full it is, what it holds, and its priorities."""

import numpy as np

from workbench.buffers.prioritized import PrioritizedSampler
from workbench.buffers.replay_buffer import ReplayBuffer
from workbench.views.page import bar, count, escape, page, table

_BLUE, _ORANGE = "#3b82c4", "#f58220"
_MOST_BARS = 100


def buffer_html(buffer: ReplayBuffer) -> str:
    """The view as an HTML fragment. The caller holds the buffer's lock."""
    storage, filled = buffer.storage, len(buffer)
    kinds = escape(type(storage).__name__), escape(repr(buffer.sampler))
    size = f'<span class="end">{_size(storage.nbytes)} for tensors</span>'
    body = bar("<b>ReplayBuffer</b>", *kinds, size) + (
        f'<div style="position:relative;height:12px;background:#8883">'
        f'<div style="height:100%;width:{filled / buffer.capacity:.2%};background:{_BLUE}"></div>'
        f'<div style="position:absolute;top:-3px;left:{buffer.cursor / buffer.capacity:.2%};'
        f'width:2px;height:18px;background:{_ORANGE}"></div></div>'
    )
    body += bar(
        f"{filled:,} of {count(buffer.capacity, 'slot')} filled",
        f"{storage.written:,} written in all",
        f"the next goes to slot {buffer.cursor:,}",
        dim=True,
    )
    if filled and isinstance(buffer.sampler, PrioritizedSampler):
        body += _priorities(buffer.sampler.priorities(), buffer.capacity)
    if filled:
        leaves = sorted((".".join(key), str(leaf)) for key, leaf in storage.leaves.items())
        body += table(["Key", "One item"], leaves)
    return page(body)


def _priorities(priorities: np.ndarray, capacity: int) -> str:
    """Bars that line up with the slots above them. Each shows the largest of its slots."""
    width = -(-capacity // _MOST_BARS)
    starts = np.arange(0, len(priorities), width)
    heights = np.maximum.reduceat(priorities, starts) / (priorities.max() or 1)
    bars = "".join(
        f'<div style="position:absolute;bottom:0;left:{start / capacity:.2%};height:{height:.1%};'
        f"width:calc({min(width, len(priorities) - start) / capacity:.2%} - 1px);"
        f'min-width:1px;min-height:1px;background:{_BLUE}"></div>'
        for start, height in zip(starts.tolist(), heights.tolist(), strict=True)
    )
    each = "by slot" if width == 1 else f"the largest in each {width:,} slots"
    figures = {"least": priorities.min(), "mean": priorities.mean(), "most": priorities.max()}
    caption = bar(f"Priorities, {each}", *(f"{k} {v:.3g}" for k, v in figures.items()), dim=True)
    return f'<div style="position:relative;height:48px;margin-top:8px">{bars}</div>{caption}'


def _size(nbytes: int) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if nbytes >= size:
            return f"{nbytes / size:.1f} {unit}"
    return count(nbytes, "byte")
