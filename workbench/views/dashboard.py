"""Plots that update while a cell trains."""

import time
from typing import TYPE_CHECKING, Any

from workbench.views.page import in_notebook, page, shell
from workbench.views.run import headline, overview

if TYPE_CHECKING:
    from workbench.runs.run import Run

# After a redraw, this many times its cost must pass before the next.
_PATIENCE = 20


class Dashboard:
    """A trainer callback that plots the run in the notebook as it goes.

    It shows reward and its terms, held-out accuracy, KL, entropy, reply length, the shares cut off,
    clipped and with no spread, where the time goes, and what ``run.diagnose()`` finds. For
    another algorithm than GRPO, it shows the metrics that ``update`` returns. Steps are
    skipped so that drawing takes about a twentieth of the time. The last one is always drawn when
    the cell ends, and is saved with the notebook. If the cell's value is the run, which shows the
    same plots, that takes the dashboard's place. Outside a notebook it draws nothing.

    Example:
        >>> run = wb.GRPOTrainer(policy, env, callbacks=[wb.Dashboard()]).train(steps=40)
    """

    def __init__(self) -> None:
        self._run: Run | None = None
        self._output: Any = None
        self._due = 0.0
        self._awaits_end_of_cell = False

    def __call__(self, run: "Run") -> None:
        if self._awaits_end_of_cell and run is not self._run:
            self._finish()  # Each run keeps a picture of its own.
        self._run = run
        if not in_notebook():
            return
        if not self._awaits_end_of_cell:
            shell().events.register("post_run_cell", self._finish)
            self._awaits_end_of_cell = True
        if self._output is None or time.monotonic() >= self._due:
            self._draw()

    def on_start(self, run: "Run") -> None:
        """Follow the run from now, as ``train`` may end before it calls back after a step."""
        self(run)

    def _draw(self) -> None:
        from IPython.display import display

        if self._run is None or not self._run.metrics:
            return
        start = time.monotonic()
        bundle = {"text/html": self._repr_html_(), "text/plain": ", ".join(headline(self._run))}
        if self._output is None:
            self._output = display(bundle, raw=True, display_id=True)
        else:
            self._output.update(bundle, raw=True)
        self._due = start + _PATIENCE * (time.monotonic() - start)

    def _finish(self, cell: Any = None) -> None:
        shell().events.unregister("post_run_cell", self._finish)
        try:
            if cell is None or cell.result is not self._run:
                self._draw()
            elif self._output is not None:  # The run has drawn itself, as the cell's value.
                self._output.update({"text/plain": ""}, raw=True)
        finally:
            self._output, self._awaits_end_of_cell = None, False

    def _repr_html_(self) -> str:
        return page(overview(self._run) if self._run else "Pass this in a trainer's callbacks.")
