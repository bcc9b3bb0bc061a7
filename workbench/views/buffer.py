"""A replay buffer at a glance: how full it is, what it holds, and its priorities."""

import numpy as np

from workbench.buffers.prioritized import PrioritizedSampler
from workbench.buffers.replay_buffer import ReplayBuffer
from workbench.views.page import count, escape, page, table

_BLUE, _ORANGE = "#3b82c4", "#f58220"
_MOST_BARS = 100


def buffer_html(buffer: ReplayBuffer) -> str:
    """The view as an HTML fragment. The caller holds the buffer's lock."""
    storage, filled = buffer.storage, len(buffer)
    body = (
        f'<div class="bar"><b>ReplayBuffer</b><span>{escape(type(storage).__name__)}</span>'
        f"<span>{escape(repr(buffer.sampler))}</span>"
        f'<span class="end">{_size(storage.nbytes)} for tensors</span></div>'
        f'<div style="position:relative;height:12px;background:#8883">'
        f'<div style="height:100%;width:{filled / buffer.capacity:.2%};background:{_BLUE}"></div>'
        f'<div style="position:absolute;top:-3px;left:{buffer.cursor / buffer.capacity:.2%};'
        f'width:2px;height:18px;background:{_ORANGE}"></div></div>'
        f'<div class="bar dim"><span>{filled:,} of {count(buffer.capacity, "slot")} filled</span>'
        f"<span>{storage.written:,} written in all</span>"
        f"<span>the next goes to slot {buffer.cursor:,}</span></div>"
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
    return (
        f'<div style="position:relative;height:48px;margin-top:8px">{bars}</div>'
        f'<div class="bar dim"><span>Priorities, {each}</span>'
        f"<span>least {priorities.min():.3g}</span><span>mean {priorities.mean():.3g}</span>"
        f"<span>most {priorities.max():.3g}</span></div>"
    )


def _size(nbytes: int) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if nbytes >= size:
            return f"{nbytes / size:.1f} {unit}"
    return count(nbytes, "byte")
