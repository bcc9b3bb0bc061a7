"""Runs as DataFrames."""

import math

import pytest

import workbench as wb
from tests.views.runs import made_up, with_rollouts


def test_a_sweep_has_settings_and_results_as_numbers():
    runs = [
        made_up([0.0, *[0.5] * 5], (0.3, 0.9), lr=1e-5, kl=0, steps=6, terms={"right": 2.0}),
        made_up([0.25, None], (0.3,), lr=2e-5, kl=0.1, steps=6, tools=["add"]),
    ]
    for run, kl in zip(runs, (0.0, 0.2), strict=True):
        run.metrics = [row | {"kl": kl} for row in run.metrics]
    frame = wb.to_pandas(runs)
    wanted = {
        "lr": [1e-5, 2e-5],
        "terms.right": [2.0, math.nan],
        "steps_done": [6, 2],
        "before/accuracy": [0.3, 0.3],
        "after/accuracy": [0.9, math.nan],
        "after/low": [0.8, math.nan],
        "last/reward": [0.5, 0.25],
        "last/kl": [math.nan, 0.2],
    }
    for key, column in wanted.items():
        assert frame.select_dtypes("number")[key].tolist() == pytest.approx(column, nan_ok=True)
    assert frame["finished"].tolist() == [True, False] and frame.groupby("tools").ngroups == 1
    assert wb.to_pandas(runs[1:])["after/accuracy"].dtype == float


def test_steps_are_numbers_even_where_nothing_was_scored():
    frame = made_up([None, None], (0.3, 0.9), lr=1).to_pandas()
    assert list(frame.select_dtypes("number")) == list(frame) and list(frame.index) == [1, 2]
    assert frame.attrs["config"]["lr"] == 1 and frame.attrs["summary"]["after"]["accuracy"] == 0.9
    both = wb.to_pandas({"a": made_up([0.1]), "b": made_up([0.2, 0.3])}, "steps")
    assert both["reward"].to_dict() == {("a", 1): 0.1, ("b", 1): 0.2, ("b", 2): 0.3}


def test_episodes_have_a_row_each(tmp_path):
    frame = with_rollouts(tmp_path).to_pandas("episodes")
    assert frame.index.names == ["step", "episode"] and len(frame) == 8
    assert frame.loc[2, "reward"].tolist() == [0, 1, 0, 1]
    last = frame.loc[2, 3]
    assert (last["last_user_message"], last["response"], last["group"]) == ("second", "step 2 b", 1)
    assert (last["response_tokens"], last["mean_log_prob"]) == (9, -(1 + 9) / 2 / 4)
    assert set(frame.select_dtypes(["number", "bool"])) == set(frame) - {
        *("last_user_message", "response", "answer")
    }
    assert wb.to_pandas([tmp_path], "episodes").loc[str(tmp_path)].equals(frame)


def test_bad_input_names_the_fix():
    with pytest.raises(ValueError, match="no episodes"):
        made_up([0.5]).to_pandas("episodes")
    with pytest.raises(ValueError, match="'steps' or 'episodes', not 'metrics'"):
        wb.to_pandas([made_up([0.5])], "metrics")
    with pytest.raises(ValueError, match="at least one"):
        wb.to_pandas([])
