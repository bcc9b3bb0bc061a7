"""However a cell's training ends, the cell has one dashboard."""

import pytest
from IPython.core.interactiveshell import InteractiveShell

import workbench as wb
from tests.views.test_plots import Falling
from workbench.views import dashboard


@pytest.fixture
def run_cell(monkeypatch, tmp_path):
    """Runs code in IPython, and returns the last text of each output that it displayed."""
    shell, outputs = InteractiveShell.instance(ipython_dir=str(tmp_path)), {}

    def publish(data, transient, **_):
        outputs[transient["display_id"]] = data["text/plain"]

    def run_cell(code, **names):
        outputs.clear()
        shell.user_ns.update(names)
        error = shell.run_cell(code, store_history=True).error_in_exec
        return list(filter(None, outputs.values())), type(error)

    monkeypatch.setattr(dashboard, "in_notebook", lambda: True)
    monkeypatch.setattr(shell.display_pub, "publish", publish)
    yield run_cell
    shell.restore_sys_module_state()
    InteractiveShell.clear_instance()


def test_an_interrupt_in_the_last_evaluation_and_each_run_after_it(run_cell):
    calls = []

    def evaluate():
        calls.append(len(calls))
        if len(calls) == 2:
            raise KeyboardInterrupt
        return {"score": len(calls)}

    loop = wb.Loop(int, Falling(), callbacks=[wb.Dashboard()], evaluate=evaluate)
    code, start = "loop.train(2, progress=False);", "2 steps, last loss 0.5, score before 1"
    assert run_cell(code, loop=loop) == ([start], KeyboardInterrupt)
    assert run_cell(code) == ([f"{start}, score after 3"], type(None))
    assert run_cell(code + code) == ([f"{start}, score after 5"], type(None))


def test_an_interrupt_before_the_first_picture_still_leaves_one(run_cell):
    def interrupt(run):
        raise KeyboardInterrupt

    loop = wb.Loop(int, Falling(), callbacks=[interrupt, wb.Dashboard()])
    shown, error = run_cell("loop.train(2, progress=False)", loop=loop)
    assert (shown, error) == (["1 step, last loss 1"], KeyboardInterrupt)


def test_a_run_that_is_the_cells_value_takes_the_place_of_its_dashboard(run_cell):
    loop = wb.Loop(int, Falling(), callbacks=[wb.Dashboard()])
    assert run_cell("loop.train(2, progress=False)", loop=loop)[0] == []
    assert run_cell("loop.train(2, progress=False).metrics")[0] == ["2 steps, last loss 0.5"]
