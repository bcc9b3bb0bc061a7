import subprocess
import sys

import pytest
from bs4 import BeautifulSoup

import workbench as wb
from tests.tiny import tiny_policy
from tests.training.setups import ROWS, make_env, make_trainer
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


def texts(figure):
    return {axes.get_title("left"): [t.get_text() for t in axes.texts] for axes in figure.axes}


def test_an_interrupted_run_is_kept_apart_and_marked():
    whole = [made_up([0.5] * 3, (0.3, 0.5), steps=3, seed=seed) for seed in (0, 1)]
    early = made_up([0.0], (0.3,), steps=3, seed=2)
    in_last_evaluation = made_up([0.0] * 3, (0.3,), steps=3, seed=3)
    runs = [*whole, early, in_last_evaluation]
    for given, name in [(runs, "runs"), ({"mine": runs}, "mine")]:
        view = wb.compare(given, display=False)
        names = [name, f"{name} (stopped at 1)", f"{name} (stopped at 3)"]
        assert [row["experiment"] for row in view.rows] == names
        assert [row["seeds"] for row in view.rows] == ["0, 1", "2", "3"]
        assert [text.get_text() for text in view.figure.legends[0].texts] == names
    assert view.to_pandas().groupby("experiment")["last/reward"].mean().tolist() == [0.5, 0, 0]


def test_runs_in_memory_on_other_data_or_with_another_env_are_kept_apart_and_marked():
    def run(seed, **options):
        return make_trainer(env=make_env(seed=seed, **options), seed=seed).train(1, progress=False)

    def rows(*runs):
        return [(row["experiment"], row["seeds"]) for row in wb.compare(runs, display=False).rows]

    first, second = run(0), run(1)
    assert rows(first, second, run(2, rows=ROWS[:4])) == [("data 1", "0, 1"), ("data 2", "2")]
    assert rows(first, run(2, prefill="So")) == [("env.prefill=–", "0"), ("env.prefill=So", "2")]


def test_a_kl_with_no_reference_is_not_measured():
    def run(**options):
        return make_trainer(**options).train(1, progress=False)

    term = wb.KLRewardTransform(tiny_policy(), 0.1)
    without, with_kl, shaped = run(), run(kl=0.1), run(env=make_env().append_transform(term))
    title = "KL to the reference"
    found = [texts(metrics_figure(each))[title] for each in (without, with_kl, shaped)]
    assert found == [["not measured"], [], []]
    assert texts(wb.compare([without], "kl", display=False).figure) == {title: ["not measured"]}
    (axes,) = wb.compare([without, with_kl], "kl", display=False).figure.axes
    assert [len(line.get_xdata()) for line in axes.lines] == [0, 1]
    assert "not measured: kl=0.0" in axes.get_xlabel()


class Falling:
    def update(self, step):
        return {"loss": 1 / step}

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


@pytest.mark.parametrize("every", [None, 1, 2])
@pytest.mark.parametrize(("name", "key"), [("eval_loss", "eval_loss"), ("loss", "eval/loss")])
def test_a_run_that_logs_only_a_loss_keeps_it_apart_from_the_held_out_one(name, key, every):
    loop = wb.Loop(int, Falling(), evaluate=lambda: {name: 9 - len(run.metrics)}, eval_every=every)
    run = loop.run
    loop.train(4, progress=False)
    losses = [[step, 1 / step] for step in (1, 2, 3, 4)]
    held_out = [[step, 9 - step] for step in range(0, 5, every or 4)]
    view = wb.compare([run], display=False)
    for figure in (metrics_figure(run), view.figure):
        lines = {a.get_title("left"): a.lines[0].get_xydata().tolist() for a in figure.axes}
        assert lines == {"loss": losses, key: held_out}
    assert view.rows[0]["loss, last 5 steps"] == "0.521" and view.rows[0][f"{name} after"] == "5"
    figure = wb.learning_curve(run)
    assert texts(figure) == {"loss": [], "Held-out loss": ["before 9", "after 5"]}
    assert figure.axes[0].lines[0].get_xydata().tolist() == losses


@pytest.mark.parametrize("evaluate", [None, lambda: {"score": None}, lambda: {"accuracy": 0.5}])
def test_every_plot_takes_a_loss_with_any_evaluation(evaluate):
    run = wb.Loop(int, Falling(), evaluate=evaluate).train(2, progress=False)
    assert "last loss 0.5" in run._repr_html_()
    assert wb.learning_curve(run).axes[0].get_title("left") == "loss"
    assert wb.compare([run, made_up([0.25])], display=False).rows[0]["loss, last 5 steps"] == "0.75"
