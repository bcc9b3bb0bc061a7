import json
from fractions import Fraction

import pytest

import workbench as wb
from tests.tasks.scripted import Scripted, play
from workbench.chat.rollouts import episodes

PROBLEM = {"question": "Three bags hold 400 nails each. How many?", "answer": "3 * 400\n#### 1,200"}
ROW = {"prompt": "2 + 3?", "answer": "5"}


def rewards(rows, replies, *transforms, **options):
    return episodes(play(rows, replies, *transforms, **options))["reward"].tolist()


def test_gsm8k_from_a_file_has_the_prompt_the_number_and_the_solution(tmp_path):
    (tmp_path / "train.jsonl").write_text(json.dumps(PROBLEM))
    task = wb.gsm8k(tmp_path / "train.jsonl")
    (row,) = task.train
    assert (row["answer"], row["solution"], task.held_out) == ("1,200", PROBLEM["answer"], [])
    assert "<answer>" in row["messages"][0]["content"]
    assert row["messages"][1:] == [{"role": "user", "content": PROBLEM["question"]}]
    assert rewards(task.train, ["<answer>1200</answer>", "400"], wb.Reward(task.correct)) == [1, 0]


def test_gsm8k_asks_the_hub_for_both_splits(monkeypatch):
    import datasets

    def load_dataset(name, config, split):
        return datasets.Dataset.from_list([PROBLEM | {"question": f"{name} {config} {split}"}])

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    task = wb.gsm8k(system=None)
    asked = [row["messages"][0]["content"] for row in task.train + task.held_out]
    assert asked == ["openai/gsm8k main train", "openai/gsm8k main test"]


def test_shaped_terms_are_logged_apart():
    expected = {
        "<think>2 < 3, add</think><answer>5</answer>": (1, 1, 1),
        "<think>add</think> <answer>6</answer>": (0, 1, 1),
        "5": (1, 0, 0),
        "<think> </think><answer>5</answer>": (1, 0, 1),
        "<think>a</think><answer>4</answer><answer>5</answer>": (0, 1, 0),
        "<think>a</think><think>b</think><answer>5</answer>": (1, 0, 1),
        "<think><answer>5</answer></think>": (0, 0, 0),
        "<answer>5</answer><think>a</think>": (0, 0, 0),
        "<think>it is 5": (0, 0, 0),
    }
    batch = episodes(play([ROW], list(expected), wb.ShapedCorrectnessReward()))
    terms = [batch["rewards", name].tolist() for name in ("correct", "think_block", "answer_block")]
    assert list(zip(*terms, strict=True)) == list(expected.values())
    assert batch["reward"][:3].tolist() == pytest.approx([1.2, 0.2, 1.0])


def test_form_may_not_outweigh_being_right_or_count_as_accuracy():
    with pytest.raises(ValueError, match="must outweigh form"):
        wb.ShapedCorrectnessReward(think_block=0.5, answer_block=0.5)
    reward = wb.ShapedCorrectnessReward(lambda: 0.0, correct=3, think_block=1)
    env = wb.ChatEnv(["other"]).append_transform(reward)
    policy = Scripted("<think>a</think><answer>6</answer>")
    result = wb.evaluate(policy, env, [ROW])
    assert (result.accuracy, result.reward) == (0, pytest.approx(1.1))


def test_countdown_puzzles_are_distinct_repeatable_and_solvable():
    task = wb.countdown(300, 50, numbers=4)
    rows = task.train + task.held_out
    assert len({(row["target"], *sorted(row["numbers"])) for row in rows}) == 350
    assert wb.countdown(10, 50, numbers=4).held_out == task.held_out
    for row in rows:
        assert Fraction(eval(row["answer"])).limit_denominator(1000) == row["target"]
        assert task.correct(f"<answer>{row['answer']}</answer>", row["numbers"], row["target"]) == 1
    with pytest.raises(ValueError, match="Ask for fewer"):
        wb.countdown(numbers=2, largest=3)


def test_countdown_takes_any_right_expression_and_nothing_else():
    right = [
        "4 * 5 - 3",
        "<answer>-3 + 5 × 4 = 17</answer>",
        r"\boxed{(5 \times 4) - 3}",
        "So:\n4x5-3.",
    ]
    wrong = ["17", "4 * 5 + 3 = 17", "4 * 5 - 3 + 0", "4 * 3 + 5 or 4 * 5 - 3", "4 ** 5 ** 3"]
    wrong += ["4 * (5 - 3", "(" * 500, "__import__('os')", "<think>\n4 * 5 - 3", ""]
    reward = wb.ShapedCorrectnessReward(wb.countdown(1, 0).correct)
    batch = episodes(
        play([{"prompt": "?", "numbers": [4, 5, 3], "target": 17}], right + wrong, reward)
    )
    assert batch["rewards", "correct"].tolist() == [1] * len(right) + [0] * len(wrong)
    assert wb.countdown(1, 0).correct("3 / (4 - 4)", [3, 4, 4], 3) == 0


def test_a_reasoning_gym_task_is_held_out_and_pays_nothing_for_hedging():
    task = wb.reasoning_gym("leg_counting", 60, 20, min_animals=1, max_animals=1, max_instances=2)
    train, held_out = (
        {row["messages"][-1]["content"] for row in rows} for rows in (task.train, task.held_out)
    )
    assert (len(task.train), len(held_out), train & held_out) == (60, 20, set())
    gold = task.train[0]["answer"]
    replies = [f"<think>a</think><answer>{gold}</answer>", gold, f"<answer>{gold} or 77</answer>"]
    assert rewards(task.train[:1], replies, wb.Reward(task.correct)) == [1, 1, 0]
    assert rewards(task.train[:1], [f"{gold}<think>"], wb.Reward(task.correct)) == [1]
    assert rewards(task.train[:1], [f"<think>{gold}"], wb.Reward(task.correct)) == [0]
    with pytest.raises(ValueError, match="leg_counting"):
        wb.reasoning_gym("leg_count")


@pytest.mark.parametrize("name", ["prime_factorization", "game_of_life_halting"])
@pytest.mark.filterwarnings("ignore:The checker of")
def test_nonsense_scores_0_where_a_checker_would_raise_or_accept_anything(name):
    task = wb.reasoning_gym(name, 1, 0)
    replies = [f"<answer>{task.train[0]['answer']}</answer>", "no idea"]
    assert rewards(task.train, replies, wb.Reward(task.correct)) == [1, 0]


def test_a_reply_on_which_a_checker_raises_scores_0_and_is_counted_and_told():
    task = wb.reasoning_gym("boxnet", 1, 0)
    with pytest.warns(UserWarning, match=r"boxnet raised.*\[1, 2\]") as told:
        assert (
            rewards(task.train, ["<answer>[1, 2]</answer>"] * 3, wb.Reward(task.correct)) == [0] * 3
        )
    assert (task.checker_errors.total(), len(told)) == (3, 1)


def test_trl_s_own_reward_functions_work():
    from trl.rewards import accuracy_reward, think_format_reward

    rows = wb.load_prompts([{"problem": "Half?", "solution": r"$\frac{1}{2}$"}])
    replies = [r"<think>a</think>\boxed{0.5}", r"\boxed{0.5}", r"<think>a</think>\boxed{2}"]
    terms = wb.TRLReward(accuracy_reward), wb.TRLReward(think_format_reward, weight=0.25)
    assert rewards(rows, replies, *terms) == [1.25, 1, 0.25]


def test_a_trl_function_gets_what_trl_would_give_it():
    seen = {}

    async def judge(prompts, completions, completion_ids, level, **kwargs):
        seen.update(prompts=prompts, completions=completions, ids=completion_ids, level=level)
        return [2.0, None]

    batch = episodes(play([ROW | {"level": 3}], ["5", "six"], wb.TRLReward(judge), system="Hi"))
    assert batch["rewards", "judge"][0] == 2 and batch["reward"][1].isnan()
    prompt = [{"role": "system", "content": "Hi"}, {"role": "user", "content": "2 + 3?"}]
    assert seen["prompts"] == [prompt, prompt] and seen["level"] == [3, 3]
    assert seen["completions"] == [
        [{"role": "assistant", "content": text}] for text in ("5", "six")
    ]
    assert list(map(len, seen["ids"])) == [2, 4]


def test_a_trl_function_can_have_strings():
    def lengths(completions, prompts):
        return [len(a + b) for a, b in zip(prompts, completions, strict=True)]

    assert rewards([ROW], ["5", "six"], wb.TRLReward(lengths, conversational=False)) == [7, 9]
