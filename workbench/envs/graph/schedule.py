"""Run transforms in turn, or concurrently in an order that gives the same result."""

import time
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Executor, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from workbench.envs.graph.terms import with_sums, with_unique_names
from workbench.envs.graph.transform import Compose, Transform, call
from workbench.envs.graph.view import Access, View, Written, lookup, merge
from workbench.envs.records import Entries, as_keys, overlap

Result = tuple[Written, float, float]  # What a node wrote, when it began, and how long it took.
_FORWARD = ("forward", "step", "reset")


class Node:
    """One transform in a graph.

    Attributes:
        after: The index of each earlier node that it waits for, with the reason.
        started: When it began in the last step, in seconds from that step's first transform.
        seconds: How long it took then, or None before the first step.
    """

    def __init__(self, transform: Transform) -> None:
        self.transform = transform
        reads, writes = as_keys(transform.in_keys), as_keys(transform.out_keys)
        self.access = transform._access()
        self.root_access = Access(as_keys(transform.root_keys), (), "root_keys", None)
        self.inverse_access: Access | None = None
        if transform.has_inverse:
            declared = as_keys(transform.inverse_keys)
            self.inverse_on = declared or writes
            if not self.inverse_on and not reads:
                raise ValueError(
                    f'{transform} has an inverse but no keys. Set inverse_keys, as in ["action"].'
                )
            both = declared or reads + writes
            self.inverse_access = Access(both, both, "inverse_keys", "inverse_keys")
        elif writes and all(getattr(type(transform), m) is getattr(Transform, m) for m in _FORWARD):
            raise TypeError(f"{transform} has out_keys, but no forward(self, td) to write them.")
        self.one_way = not transform.has_inverse or transform.inverse_drifts
        held = transform.resources
        self.resources = list(held) if isinstance(held, list | tuple | set) else [held]
        self.after: dict[int, str] = {}
        self.started = 0.0
        self.seconds: float | None = None

    def reason_to_follow(self, earlier: "Node") -> str | None:
        """Why this node must wait for an earlier one, or None if it need not."""
        mine, theirs = self.access, earlier.access
        for verb, own, other in (
            ("reads", mine.reads, theirs.writes),
            ("overwrites", mine.writes, theirs.writes),
            ("overwrites", mine.writes, theirs.reads),
        ):
            for key in own:
                if any(overlap(key, each) for each in other):
                    return f"{verb} {key!r}"
        for held in (self.transform, *self.resources):
            for taken in (earlier.transform, *earlier.resources):
                if held is taken or (isinstance(held, str) and held == taken):
                    return f"shares {held if isinstance(held, str) else type(held).__name__}"
        return None

    def check_leaves_alone(self, earlier: "Node") -> None:
        """Refuse to change for good what an earlier node uses at both ends of a step."""
        # An inverse that is nearly right serves for what is read, but not for what is carried.
        used = (*earlier.access.writes, *(() if self.inverse_access else earlier.access.reads))
        for key in earlier.root_access.reads if self.one_way else ():
            if key not in self.root_access.reads and all(
                any(overlap(key, each) for each in keys) for keys in (used, self.access.writes)
            ):
                raise ValueError(
                    f"{self.transform} overwrites {key!r} and has no exact inverse, so "
                    f"{earlier.transform} would get the changed value back at the next step. "
                    "Write to another key, or give it an inverse."
                )

    def run(
        self, data: Entries, size: torch.Size, root: Entries | None, rows: Tensor | None
    ) -> Result:
        """Transform a step, or a reset if there is no `root`."""
        begun = time.perf_counter()
        view = View(data, size, self.access)
        if root is None:
            written = call(self.transform, "reset", view, view, rows)
        else:
            written = call(self.transform, "step", view, View(root, size, self.root_access), view)
        return written, begun, time.perf_counter() - begun


def _modes() -> tuple[Any, ...]:
    """Autograd's and autocast's modes. They belong to a thread, so they must be handed over."""
    accelerator = torch.accelerator.current_accelerator() or torch.device("cpu")
    devices = filter(torch.is_autocast_enabled, {"cpu", accelerator.type})
    casts = {device: torch.get_autocast_dtype(device) for device in devices}
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), casts


def _run_elsewhere(modes: tuple[Any, ...], node: Node, *args: Any) -> Result:
    grad, inference, casts = modes
    with torch.inference_mode(inference), torch.set_grad_enabled(grad), ExitStack() as contexts:
        for device, dtype in casts.items():
            contexts.enter_context(torch.autocast(device, dtype))
        return node.run(*args)


class TransformGraph:
    """The transforms of an env, and who waits for whom. It draws itself in a notebook.

    A transform waits for an earlier one if it reads what that one writes, writes what that one
    reads or writes, or shares a resource with it.

    Attributes:
        transforms: The transforms, in the order of appending.
        nodes: Their nodes, with those of the weighted sums that join reward terms.
        seconds: How long all of them took in the last step.
    """

    def __init__(self, transforms: Sequence[Transform]) -> None:
        self.transforms = with_unique_names(Compose(*transforms).transforms)
        self.nodes = [Node(transform) for transform in with_sums(self.transforms)]
        for i, node in enumerate(self.nodes):
            reasons = enumerate(map(node.reason_to_follow, self.nodes[:i]))
            node.after = {j: reason for j, reason in reasons if reason}
            for j in node.after:
                node.check_leaves_alone(self.nodes[j])
        self.seconds: float | None = None
        self._pool: ThreadPoolExecutor | None = None
        self._running: dict[Future[Any], int] = {}

    def inverse(self, data: Entries, size: torch.Size) -> tuple[Entries, list[Entries]]:
        """Undo the transforms, last to first. Also returns the input as each node knows it."""
        if self._running:
            self._settle()
        roots = []
        for node in reversed(self.nodes):
            roots.append(data)
            access = node.inverse_access
            if access and any(lookup(data, k) is not None for k in node.inverse_on or access.reads):
                view, data = View(data, size, access), dict(data)
                merge(data, call(node.transform, "inverse", view, view), size)
        return data, roots[::-1]

    def forward(
        self,
        data: Entries,
        size: torch.Size,
        roots: Sequence[Entries] | None = None,
        rows: Tensor | None = None,
        concurrent: bool | Executor = False,
    ) -> Entries:
        """Transform what a step returned, or a reset if there are no `roots`."""
        if self._running:
            self._settle()
        begun, data = time.perf_counter(), dict(data)
        if concurrent:
            results = self._run_concurrently(data, size, roots, rows, concurrent)
        for i, node in enumerate(self.nodes):
            if concurrent:
                written, started, seconds = results[i]
            else:
                written, started, seconds = node.run(data, size, roots[i] if roots else None, rows)
            merge(data, written, size)
            if roots:
                node.started, node.seconds = started - begun, seconds
        if roots:
            self.seconds = time.perf_counter() - begun
        return data

    def _run_concurrently(
        self,
        data: Entries,
        size: torch.Size,
        roots: Sequence[Entries] | None,
        rows: Tensor | None,
        executor: bool | Executor,
    ) -> dict[int, Result]:
        if isinstance(executor, bool):
            self._pool = self._pool or ThreadPoolExecutor(len(self.nodes) or 1, "transform")
            executor = self._pool
        modes = _modes()
        results: dict[int, Result] = {}
        while len(results) < len(self.nodes):
            for i, node in enumerate(self.nodes):
                started = i in results or i in self._running.values()
                if not started and all(j in results for j in node.after):
                    # Built in the order of appending, so that who finished first never shows.
                    seen = dict(data)
                    for j in sorted(j for j in results if j < i):
                        merge(seen, results[j][0], size)
                    args = seen, size, roots[i] if roots else None, rows
                    self._running[executor.submit(_run_elsewhere, modes, node, *args)] = i
            # On Windows, only a wait with a timeout can be interrupted.
            finished = wait(self._running, 0.2, FIRST_COMPLETED).done
            if any(future.exception() for future in finished):
                in_order = sorted(self._running, key=self._running.__getitem__)
                self._settle()
                raise next(e for f in in_order if not f.cancelled() and (e := f.exception()))
            results |= {self._running.pop(future): future.result() for future in finished}
        return results

    def _settle(self) -> None:
        """Let what a failure or an interrupt left running finish, and drop its results."""
        running = [future for future in self._running if not future.cancel()]
        while wait(running, 0.2).not_done:
            pass
        self._running.clear()

    def close(self) -> None:
        """End the graph's threads. It starts new ones if it runs again."""
        if self._pool:
            self._pool.shutdown(wait=False, cancel_futures=True)
            self._pool = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_pool": None, "_running": {}}

    def __repr__(self) -> str:
        lines = []
        for i, node in enumerate(self.nodes):
            waits = "; ".join(f"after {j}: {reason}" for j, reason in node.after.items())
            took = "" if node.seconds is None else f"  {node.seconds * 1e3:.3g} ms"
            lines.append(f"{i}. {node.transform}{took}" + (f"  ({waits})" if waits else ""))
        return "\n".join(lines) or "No transforms"

    def _repr_html_(self) -> str:
        from workbench.views.graph import graph_html

        return graph_html(self)
