import json
import pickle
import warnings

import pytest

import workbench as wb
from tests.tasks.scripted import Scripted, play
from workbench.tasks.correct import warn_of_unpaid_answers

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def rows_of(*answers, prompt="Label this."):
    return [{"prompt": f"{prompt} {i}", "answer": answer} for i, answer in enumerate(answers)]


def paid(rows, replies, term=None):
    """The replies that are paid for the first row."""
    batch = wb.episodes(play(rows, replies, term or wb.AnswerReward()))
    return [reply for reply, score in zip(replies, batch["rewards", "correct"]) if score == 1]  # noqa: B905


@pytest.mark.parametrize("term", [wb.AnswerReward, wb.ShapedCorrectnessReward])
def test_a_reply_that_names_just_its_label_is_paid(term):
    right = ["This is a positive review.", "Positive. The reviewer liked the film.", "**POSITIVE**"]
    right += ["It is positive, not negative.", "Positive or negative? The answer is positive."]
    right += ["<think>negative</think>A positive one.", "Positive rather than negative"]
    wrong = ["It is not positive.", "I don't think that it is positive.", "negative\npositive", ""]
    wrong += [
        "positive, negative, neutral",
        "non-positive",
        "positively",
        "negative",
        "Not neutral",
    ]
    wrong += ["Positive. No, that is wrong.", "Positive? No.", "<think>positive"]
    rows = rows_of(*["positive", "negative", "neutral"] * 2)
    assert paid(rows, right + wrong, term()) == right


def test_a_label_inside_another_is_told_apart():
    labels = ["card_arrival", "card_not_working", "virtual_card_not_working"]
    replies = ["It is about card arrival.", "Intent: card_not_working", "Virtual card not working"]
    for label, reply in zip(labels, replies, strict=True):
        assert paid(rows_of(label, *labels * 2), replies) == [reply]
    replies = ["This is spam mail.", "This is not spam at all."]
    assert paid(rows_of(*["spam", "not spam"] * 2), replies) == replies[:1]
    assert paid(rows_of(*["not spam", "spam"] * 2), replies) == replies[1:]


def test_open_answers_numbers_and_letters_are_not_labels():
    assert paid(rows_of("Oslo", "Rome", "Bern"), ["Oslo", "Bergen Oslo Molde"]) == ["Oslo"]
    assert paid(rows_of(*"1212"), ["1", "1 plus 6 is 7"]) == ["1"]
    assert paid(rows_of(*"ABAB"), ["A. tin", "What a day"]) == ["A. tin"]
    assert paid(rows_of(["Oslo", "Oslo city"], "Rome", "Bern"), ["Oslo", "Rome"]) == ["Oslo"]


@pytest.mark.parametrize(
    ("labels", "right", "wrong"),
    [
        (["no", "yes", "maybe"], ["No, it does not.", "I would say no"], ["I have no idea"]),
        (["yes", "no", "maybe"], ["Yes, there is no doubt."], ["Yes or maybe"]),
        (["true", "false"], ["Yes.", "That is clearly true."], ["No.", "It is not true."]),
        (["incorrect", "correct"], ["I think this is incorrect."], ["It is not incorrect."]),
        (["正面", "负面"], ["这是正面评价"], ["不是正面评价", "正面或负面"]),
    ],
)
def test_labels_that_are_also_ordinary_words_or_have_no_spaces(labels, right, wrong):
    assert paid(rows_of(*labels * 2), right + wrong) == right


@pytest.mark.parametrize(("position", "letter"), [(1, "B"), (11, "L")])
def test_a_loaded_choice_is_paid_with_its_own_text(position, letter):
    choices = [f"Vitamin {x} or iron" for x in "DCBAEFGHIJKL"]
    rows = wb.load_prompts([{"question": "Which?", "choices": choices, "answer": letter}])
    own, asked = f"{letter}. {choices[position]}", rows[0]["messages"][0]["content"]
    right = [letter, own, f"The correct choice is {own}.", f"{asked}\nThe answer is {letter}."]
    wrong = [f"A. {choices[0]}", f"A. {choices[0]}\n{own}", f"A or {own}", asked]
    assert paid(rows, right + wrong) == right


def test_labels_can_be_given_or_turned_off():
    replies = ["A positive review", "Positive and negative"]
    term = wb.AnswerReward(labels=["positive", "negative"])
    assert paid(rows_of("positive"), replies, term) == replies[:1]
    assert paid(rows_of(*["positive", "negative"] * 2), replies, wb.AnswerReward(labels=())) == []
    with pytest.raises(TypeError, match="list of strings"):
        wb.AnswerReward(labels="positive")


def test_held_out_rows_are_judged_by_the_training_labels():
    env = wb.ChatEnv(rows_of(*["good", "bad", "mixed"] * 2)).append_transform(wb.AnswerReward())
    policy = Scripted("A good film.", "Both good and mixed.")
    assert wb.evaluate(policy, env, rows_of("good", "good", prompt="New")).accuracy == 0.5


def test_evaluating_changes_no_training_reward():
    env = wb.ChatEnv(rows_of(*["good", "bad", "mixed"] * 2), 1, 1, shuffle=False)
    env = env.append_transform(wb.AnswerReward())
    wb.evaluate(Scripted("good"), env, rows_of(*["good", "bad"] * 9, prompt="New"))
    assert wb.episodes(env.rollout(policy=Scripted("Both good and mixed.")))["reward"] == 0


def test_a_formula_copied_from_the_question_is_not_paid():
    rows = [{"prompt": r"Simplify $\sqrt{242}$.", "answer": r"11\sqrt{2}"}]
    replies = [r"\boxed{11 \sqrt2}", r"\boxed{\sqrt{242}}", rows[0]["prompt"]]
    assert paid(rows, replies) == replies[:1]
    rows = [{"prompt": r"Which is larger, $\frac12$ or $\frac13$?", "answer": "1/2"}]
    assert paid(rows, [r"\boxed{\frac12}"])
    assert paid([{"prompt": "What is 1/25 of 12.5?", "answer": "0.5"}], ["1/2"])
    assert paid([{"prompt": r"Is 1 or $\sqrt{2}$ larger?", "answer": r"\sqrt2"}], [r"$\sqrt{2}$"])
    question = "Tom keeps his 5 pears. How many has he?"
    assert paid([{"prompt": question, "answer": "5"}], [question, "5"]) == ["5"]


def test_the_term_loads_the_state_of_a_plain_reward_and_can_be_pickled():
    old = wb.ChatEnv(rows_of("5")).append_transform(wb.Reward(lambda: 1.0, name="correct"))
    new = wb.ChatEnv(rows_of("5")).append_transform(pickle.loads(pickle.dumps(wb.AnswerReward())))
    old.rollout(policy=Scripted("5"))
    new.load_state_dict(json.loads(json.dumps(old.state_dict())))
    assert new.state_dict()["base_env"] == old.state_dict()["base_env"]
    assert new.transforms[0].weights == {"correct": 1.0}


@pytest.mark.parametrize("gold", ['{"ground_truth": "42"}', "we add them all " * 5, " ", []])
def test_an_answer_that_cannot_be_paid_is_told_once_before_the_first_step(gold):
    rows = rows_of("5", gold, None, "we add them all " * 5 + r"to get \boxed{3}")
    env = wb.ChatEnv(rows).append_transform(wb.AnswerReward())
    with pytest.warns(UserWarning, match="In 1 of 4 rows.*row 1.*--answer-column"):
        env.bind(Scripted("5"))
    env.with_prompts(rows).bind(Scripted("5"))


def test_replies_that_hold_the_answer_and_earn_nothing_are_told():
    def told(replies, term):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            warn_of_unpaid_answers(wb.episodes(play(rows_of(*["12"] * 4), replies, term)))
        return [str(warning.message)[:15] for warning in caught]

    exact = wb.Reward(lambda response, answer: float(response == answer))
    assert told(["It is 12.", "7"], exact) == ["4 of 8 replies "]
    assert told(["It is 12.", "7"], wb.AnswerReward()) == []
    assert told(["112", "12.5", "-12", "<think>12</think>7"], exact) == []
    assert told(["It is 12.", "12", "12"], exact) == []
