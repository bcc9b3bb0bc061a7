import subprocess
import sys

import pytest
from bs4 import BeautifulSoup

import workbench as wb
from tests.views.runs import made_up
from workbench.views.run import metrics_figure


def test_the_learning_curve_has_the_rewards_and_the_intervals():
    reward, accuracy = wb.learning_curve(made_up([0.25, None, 0.75], (0.3, 0.9))).axes
    assert reward.lines[0].get_xydata().tolist() == [[1, 0.25], [3, 0.75]]
    bars = [bar.get_segments()[0].flatten().tolist() for bar in accuracy.collections]
    assert bars == [pytest.approx([0, 0.2, 0, 0.35]), pytest.approx([3, 0.8, 3, 0.95])]


@pytest.mark.parametrize("rewards", [[], [None], [0.5], [0.1 * i for i in range(40)]])
def test_any_run_can_be_drawn(rewards, tmp_path):
    run = made_up(rewards, model="<script>")
    wb.learning_curve(run).savefig(tmp_path / "curve.png")
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")
    page = BeautifulSoup(run._repr_html_(), "html.parser")
    assert len(page.select("img")) == bool(rewards)
    assert "<script>" in page.get_text() and not page.select("script")


def test_plotting_leaves_pyplot_alone():
    code = (
        "import sys, types; from workbench.views.curves import learning_curve;"
        "run = types.SimpleNamespace(metrics=[{'step': 1, 'reward': 1}], summary={});"
        "learning_curve(run)._repr_html_(); sys.exit('matplotlib.pyplot' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_dashboard_shows_the_terms_and_where_the_time_goes():
    reward, *_, time = metrics_figure(made_up([0.25, 0.75])).axes
    assert [list(line.get_ydata()) for line in reward.lines] == [
        [0.25, 0.75],
        [0.25, 0.75],
        [0.5, 0.5],
    ]
    tops = {area.get_label(): area.get_paths()[0].vertices[:, 1].max() for area in time.collections}
    assert tops == {"sample": 1, "backward": 3, "other": 4}


def test_outside_a_notebook_the_dashboard_is_quiet_and_keeps_a_static_form(capsys):
    dashboard = wb.Dashboard()
    dashboard(made_up([0.25, 0.75]))
    assert capsys.readouterr().out == "" and "last reward 0.75" in dashboard._repr_html_()


def test_compare_pools_seeds_and_lists_only_the_settings_that_differ():
    runs = [
        made_up([0.0, 0.2], (0.3, 0.5), lr=1, kl=0, seed=0),
        made_up([0.1, 0.1], (0.3, 0.4), lr=2, kl=0, seed=0),
        made_up([0.4, 0.6, 0.8], (0.3, 0.7), lr=1, kl=0, seed=1),
    ]
    view = wb.compare(runs, "reward", display=False)
    assert view.rows[0] == {
        "experiment": "lr=1",
        "seeds": "0, 1",
        "lr": "1",
        "reward, last 5 steps": "0.35 [0.1, 0.6]",
        "accuracy before": "30.0% [30.0%, 30.0%]",
        "accuracy after": "60.0% [50.0%, 70.0%]",
    }
    assert view.rows[1]["accuracy after"] == "40.0%"
    (axes,) = view.figure.axes
    assert list(axes.lines[0].get_ydata()) == pytest.approx([0.2, 0.4, 0.8])
    band = axes.collections[0].get_paths()[0].vertices
    assert set(band[band[:, 0] == 2, 1]) == {0.2, 0.6}


def test_runs_with_the_same_seed_are_not_pooled_unless_they_are_named_together():
    runs = [made_up([0.0]), made_up([1.0])]
    assert len(wb.compare(runs, display=False).rows) == 2
    view = wb.compare({"<b>$both^": runs}, display=False)
    assert len(view.rows) == 1 and "<b>$" not in view.html


def test_compare_reads_folders_and_refuses_bad_input(tmp_path, capsys):
    run = made_up([0.5])
    run.path = tmp_path
    run.write()
    wb.compare([tmp_path])
    assert "0.5" in capsys.readouterr().out
    with pytest.raises(ValueError, match=r"metric 'rewrd'.*'reward'"):
        wb.compare([run], "rewrd")
    with pytest.raises(ValueError, match="at least one run"):
        wb.compare([])
