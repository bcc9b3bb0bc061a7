"""Sorting, filtering and searching in wb.browse."""

import math

import pytest
import torch

import workbench as wb
from tests.tasks.scripted import Scripted, play
from tests.views.controls import controls, screen
from tests.views.test_widgets import texts

# For each step, the reply and the reward of rows 0 to 3. Rows 0 and 1 answer "Apples?".
STEPS = {
    1: [("one", 0.5), ("<b>Worst\x1b", -2.0), ("a", 1.0), ("unscored", math.nan)],
    2: [("best", 3.0), ("the longest reply, cut", 0.0), ("tie", 1.0), ("worse", -1.0)],
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    run = wb.Run({}, tmp_path_factory.mktemp("run"))
    for step, rows in STEPS.items():
        replies, rewards = zip(*rows, strict=True)
        env = wb.ChatEnv(["Apples?", "Pears?"], 2, 2, shuffle=False)
        batch = wb.episodes(env.rollout(policy=Scripted(*replies)))
        batch["reward"] = torch.tensor(rewards)
        batch["truncated"] = torch.tensor([reply.endswith("cut") for reply in replies])
        run.record({"step": step}, batch)
    return run


def listed(view):
    """The step and the row of each line of the list, as in "1#3"."""
    (matches,) = controls(view, "Select")
    return " ".join("".join(label.split()[1:3]) for label, _ in matches.options)


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ({"sort": "lowest reward"}, "1#1 2#3 2#1 1#0 2#2 1#2 2#0 1#3"),
        ({"sort": "highest reward"}, "2#0 2#2 1#2 1#0 2#1 2#3 1#1 1#3"),
        ({"sort": "longest", "in_prompt": "apples"}, "2#1 1#1 2#0 1#0"),
        ({"sort": "shortest", "in_prompt": "PEARS"}, "1#2 2#2 2#3 1#3"),
        ({"only": "cut off"}, "2#1"),
        ({"only": "not scored"}, "1#3"),
        ({"only": "positive advantage"}, "2#0 2#2 1#0"),
        ({"only": "negative advantage", "sort": "earliest"}, "1#1 2#1 2#3"),
        ({"in_reply": "wors"}, "2#3 1#1"),
        ({"in_reply": "apples"}, ""),
        ({"in_reply": ".*"}, ""),
    ],
)
def test_a_query_lists_the_matches_of_every_step_in_order(run, query, expected):
    assert listed(wb.browse(run.path, **query, display=False)) == expected


def test_the_worst_reply_is_one_choice_away_and_a_match_moves_the_other_controls(run):
    view = wb.browse(run, display=False)
    sort, matches, step, group, sample = controls(view, "Sort", "Select", "Step", "Group", "Sample")
    sort.value = "lowest reward"
    assert texts(screen(view))[1:] == [r"<b>Worst\x1b<|im_end|>"] and "Worst" in view.text
    assert matches.label == r"step 1 #1 · reward -2 · 10 tokens · <b>Worst\x1b<|im_end|>"
    matches.index = 1
    assert (step.value, group.index, sample.label) == (2, 1, "#3 (reward -1)")
    sample.index = 0
    assert texts(view.html)[1:] == ["tie<|im_end|>", "worse<|im_end|>"] and matches.index is None


def test_no_match_is_said_and_an_empty_query_goes_back_to_the_group(run):
    view = wb.browse(run, in_reply="plums", display=False)
    assert view.text == "No match among 8 episodes in 2 steps."
    controls(view, "In reply")[0].value = ""
    assert len(texts(screen(view))) == 3 and not listed(view)


def test_a_long_list_is_cut_and_a_line_shows_the_place_of_the_match():
    rollout = play(["a"], ["x" * 90 + " needle " + "y" * 90] * 201)
    view = wb.browse(rollout, in_reply="Needle", display=False)
    tally, matches = controls(view, "Label", "Select")
    assert tally.value == "201 of 201 episodes in 1 step. The first 200 are listed."
    assert len(matches.options) == 200 and "…x" in matches.label and " needle " in matches.label


def test_a_bad_query_names_the_choices(run):
    with pytest.raises(ValueError, match=r"sort must be one of .*lowest reward.*not 'worst'"):
        wb.browse(run, sort="worst")
    with pytest.raises(ValueError, match=r"only must be one of .*cut off"):
        wb.browse(run, only=["cut off"])
    with pytest.raises(TypeError, match="in_reply must be the text"):
        wb.browse(run, in_reply=42)
