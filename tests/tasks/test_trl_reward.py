import pytest

import workbench as wb
from tests.tasks.scripted import play


def columns_given(rows):
    seen = {}

    def spy(completions, **columns):
        seen.update(columns)
        return [0.0] * len(completions)

    play(rows, ["a"], wb.TRLReward(spy))
    return seen


def test_a_target_keeps_its_name_and_type():
    def adds_up(completions, nums, target, **kwargs):
        return [float(sum(n) == t) for n, t in zip(nums, target, strict=True)]

    rows = wb.load_prompts([{"prompt": "Add 3 and 4", "nums": [3, 4], "target": t} for t in (7, 8)])
    assert wb.episodes(play(rows, ["a"], wb.TRLReward(adds_up)))["reward"].tolist() == [1, 0]


def test_every_column_but_the_prompt_is_passed_as_the_data_has_it():
    records = [
        {
            "Question": "Tin?",
            "choices": ["no", "yes"],
            "answer": 0,
            "response": "r",
            "history": [1],
        },
        {"Question": "Sum?", "choices": None, "answer": [1.5, 2], "response": None, "history": []},
    ]
    seen = columns_given(wb.load_prompts(records))
    assert {name: seen[name] for name in records[0]} == {
        name: [record[name] for record in records] for name in records[0]
    }
    assert "prompt" not in columns_given(wb.load_prompts(["Hi"]))


def test_columns_that_were_named_or_passed_over_keep_their_names():
    def check(completions, ask, gold, answer):
        return [float((ask, gold, answer) == (["Why?"], [3], ["long"]))]

    record = {"ask": "Why?", "gold": 3, "answer": "long"}
    rows = wb.load_prompts([record], prompt_column="ask", answer_column="gold")
    assert wb.episodes(play(rows, ["a"], wb.TRLReward(check)))["reward"].tolist() == [1]


def test_an_answer_that_was_changed_after_loading_is_the_one_passed():
    rows = wb.load_prompts([{"prompt": "?", "answer": "So #### 7"}])
    rows[0]["answer"] = "7"
    assert columns_given(rows)["answer"] == ["7"]


def test_a_column_that_the_data_lacks_is_named():
    def needs(completions, gold):
        return [0.0]

    with pytest.raises(ValueError, match="takes 'gold'"):
        play(wb.load_prompts([{"prompt": "?", "target": 1}]), ["a"], wb.TRLReward(needs))
