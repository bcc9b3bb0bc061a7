"""Made-up rows in the layouts of public data sets."""

import copy
import csv
import json
import pickle

import pytest

from workbench.data.prompts import load_prompts

pytestmark = pytest.mark.filterwarnings("error")

Q = "Which is a metal?"
THINGS = ["wood", "tin", "wool"]
ASKED = f"{Q}\n\nA. wood\nB. tin\nC. wool\n\nAnswer with the letter of the best choice."
STORY, LEFT = "A crate holds 12 pears and 5 are sold.", "How many are left?"
WORKED = "There were 12 pears, and 12 - 5 = 7 of them remain."
CITY = "Capital of Norway?"


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def read(*records, **options):
    """The last message and the answer of the first row."""
    row = load_prompts(records, **options)[0]
    return row["messages"][-1]["content"], row["answer"]


@pytest.mark.parametrize(
    ("record", "answer"),
    [
        (
            {"ID": "c-1", "Body": STORY, "Question": LEFT, "Equation": "( 12 - 5 )", "Answer": 7.0},
            "7",
        ),
        (
            {"Body": STORY, "Question": LEFT, "question_concat": f"{STORY} {LEFT}", "Answer": "7"},
            "7",
        ),
        (
            {"body": STORY, "question": LEFT, "answer": "7 (pears)", "formula": "12-5=7"},
            "7 (pears)",
        ),
        ({"passage": STORY, "question": LEFT, "answer": False}, "false"),
        ({"passage": STORY, "question": LEFT, "label": True}, "true"),
        (
            {
                "context": STORY,
                "question": LEFT,
                "answers": {"text": ["7", "7", "seven"], "answer_start": [1, 1, 2]},
            },
            ["7", "seven"],
        ),
        ({"context": STORY, "question": LEFT, "answers": {"text": [], "answer_start": []}}, None),
        (
            {"context": STORY, "question": LEFT, "answers": [{"text": "7", "answer_start": 1}]},
            ["7"],
        ),
        ({"instruction": LEFT, "context": STORY, "response": "7", "category": "closed_qa"}, "7"),
        (
            {
                "instruction": STORY,
                "input": LEFT,
                "output": "7",
                "text": f"Below is a task to do. {STORY}",
            },
            "7",
        ),
    ],
)
def test_a_story_or_an_input_is_part_of_the_prompt(record, answer):
    assert read(record) == (f"{STORY}\n\n{LEFT}", answer)


@pytest.mark.parametrize(
    "record",
    [
        {"question": Q, "choices": THINGS, "answer": "b"},
        {"question": Q, "choices": THINGS, "answer": "(B)"},
        {"question": Q, "choices": THINGS, "answer": "B. tin"},
        {"question": Q, "choices": THINGS, "answer": "Tin"},
        {"question": Q, "choices": str(THINGS), "answer": "B"},
        {"question": Q, "options": THINGS, "answer": "B", "answer_index": 1},
        {
            "question": Q,
            "options": ["A)wood", "B)tin", "C)wool"],
            "rationale": WORKED,
            "correct": "B",
        },
        {"question": Q, "options": dict(zip("ABC", THINGS, strict=True)), "answer": "tin"},
        {"question": Q, "choices": {"text": THINGS, "label": ["1", "2", "3"]}, "answerKey": "2"},
        {"question_stem": Q, "choices": {"text": THINGS, "label": list("ABC")}, "answerKey": "B"},
        {
            "question": {
                "stem": Q,
                "choices": [{"label": x, "text": t} for x, t in zip("ABC", THINGS, strict=True)],
            },
            "answerKey": "B",
        },
        {"question": Q, "A": "wood", "B": "tin", "C": "wool", "D": None, "answer": "B"},
        {"Question": Q, "Option A": "wood", "Option B": "tin", "Option C": "wool", "Answer": "B"},
    ],
)
def test_choices_are_lettered_and_the_gold_is_the_letter(record):
    assert read(record) == (ASKED, "B")


def numbered(golds, choices=THINGS):
    rows = load_prompts({"question": Q, "choices": choices, "answer": gold} for gold in golds)
    return "".join(row["answer"] for row in rows)


def test_the_whole_file_decides_how_choices_are_numbered():
    assert numbered([1, 0, 2]) == "BAC"
    assert numbered(["1", "3", "2"]) == "ACB"
    assert numbered([1, 0], ["2", "1", "7"]) == "BA"
    assert numbered(["2", "7"], ["2", "1", "7"]) == "AC"
    with pytest.warns(UserWarning, match="from 0 or positions from 1, and are read as .* 0"):
        assert numbered([1, 2]) == "BC"
    with pytest.raises(ValueError, match="number the choices in two ways"):
        numbered([0, 3])


def test_a_position_is_not_taken_for_a_number_in_the_question():
    record = {"question": "The order of (1, 2, 3)?", "choices": ["3", "1", "2"]}
    assert read(record | {"answer": 2}, record | {"answer": 0})[1] == "C"


def test_a_short_input_is_kept_though_the_instruction_holds_it():
    record = {"instruction": "Is it over 15?", "input": 5, "output": "No"}
    assert read(record) == ("Is it over 15?\n\n5", "No")


def test_endings_are_choices():
    record = {"ctx_a": "Which is", "ctx": Q, "endings": THINGS, "label": "0", "split": "val"}
    assert read(record) == (ASKED, "A")


def test_choices_that_the_prompt_letters_are_not_repeated():
    prompt = f"{Q} (a) wood (b) tin (c) wool"
    assert read({"prompt": prompt, "choices": THINGS, "answer": 0}) == (prompt, "A")


def test_a_table_of_choices_with_no_header(tmp_path):
    (path := tmp_path / "a.csv").write_text(f"{Q},wood,tin,wool,B\n")
    row = load_prompts(path, columns=["question", "A", "B", "C", "answer"])[0]
    assert (row["messages"], row["answer"]) == ([said("user", ASKED)], "B")


@pytest.mark.parametrize(
    ("columns", "answer"),
    [
        (
            {
                "reward_model": {"ground_truth": "42", "style": "rule"},
                "extra_info": {"question": WORKED},
            },
            "42",
        ),
        (
            {"reward_model": {"ground_truth": {"target": ["Oslo", "Oslo city"]}}},
            ["Oslo", "Oslo city"],
        ),
        ({"answer": ["Oslo", "Oslo city"]}, ["Oslo", "Oslo city"]),
        ({"answer": ["1814"]}, ["1814"]),
        ({"golden_answers": ["1814", 1815]}, ["1814", "1815"]),
        (
            {"answer": {"aliases": ["Christiania", "Oslo"], "value": "Oslo", "type": "x"}},
            ["Oslo", "Christiania"],
        ),
        ({"answer": [3, -4]}, "[3, -4]"),
        ({"answer": {1: 2}}, '{"1": 2}'),
        ({"solution": WORKED, "final_answer": ["7"]}, ["7"]),
        ({"answer": WORKED, "answer_number": 7, "equation_solution": "12 - 5 = 7."}, "7"),
        ({"answer": None, "answer_number": 7}, "7"),
        ({"generated_solution": WORKED, "expected_answer": "7"}, "7"),
    ],
)
def test_the_gold_is_found(columns, answer):
    assert read({"prompt": [said("user", CITY)], **columns}) == (CITY, answer)


@pytest.mark.parametrize("gold", [["3", "-4"], ["Capital", "Norway"], "['Oslo', 'Bergen']"])
def test_a_list_that_may_be_one_answer_stays_one_and_is_told(gold):
    with pytest.warns(UserWarning, match="read as one answer each.*named 'answers'"):
        _, answer = read({"question": CITY, "answer": gold})
    assert answer == (gold if isinstance(gold, str) else json.dumps(gold))


def test_a_lone_number_in_a_list_is_told():
    with pytest.warns(UserWarning, match="read as one answer each"):
        assert read({"question": LEFT, "answer": [7]}) == (LEFT, "[7]")
    assert read({"question": LEFT, "answers": [7]}) == (LEFT, ["7"])


def test_a_text_s_class_is_found_and_a_number_that_nothing_explains_is_told():
    for columns in ({"category": "good"}, {"label": 1, "label_text": "good"}):
        assert read({"text": "Fine", **columns}, prompt_template="Mood? {text}")[1] == "good"
    assert read({"prompt": Q, "category": "science"}, prompt_template="{prompt}")[1] is None
    assert read({"text": "Fine", "label": 1}, prompt_template="1 if good: {text}")[1] == "1"
    with pytest.warns(UserWarning, match="'label' are numbers such as 1"):
        read({"text": "Fine", "label": 1}, prompt_template="Good or bad? {text}")


def test_other_rows_show_that_a_list_of_numbers_holds_accepted_answers():
    records = [{"question": CITY, "answer": gold} for gold in (["1", "2"], ["Oslo", "Oslo city"])]
    assert read(*records) == (CITY, ["1", "2"])


def test_nested_values_are_read_from_a_table_s_cells(tmp_path):
    record = {"prompt": [said("user", CITY)], "reward_model": {"ground_truth": "42"}}
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([record, record.values()])
    assert load_prompts(tmp_path / "a.csv")[0]["answer"] == "42"


@pytest.mark.parametrize(
    ("record", "options", "rest"),
    [
        (
            {"problem": Q, "solution": WORKED, "answer": "7", "level": 1},
            {},
            {"answer": "7", "level": 1, "solution": WORKED},
        ),
        ({"Problem": Q, "Solution": WORKED, "ID": "I-1"}, {}, {"answer": WORKED, "ID": "I-1"}),
        (
            {"prompt": Q, "solution": "7", "reward_model": {"ground_truth": "7"}},
            {},
            {"answer": "7", "reward_model": {"ground_truth": "7"}},
        ),
        (
            {"prompt": Q, "label": "x", "response": WORKED},
            {},
            {"answer": None, "label": "x", "response": WORKED},
        ),
        ({"prompt": Q, "b": 2, "a": 1, "answer": 1}, {}, {"answer": "1", "a": 1, "b": 2}),
        (
            {"prompt": Q, "context": "a  metal", "answer": True},
            {},
            {"answer": "true", "context": "a  metal"},
        ),
        (
            {"prompt": Q, "options": ["Which", "metal"], "answer": "metal"},
            {},
            {"answer": "metal", "options": ["Which", "metal"]},
        ),
        (
            {"prompt": Q, "options": {"top_k": 1, "seed": 2}, "answer": 1},
            {},
            {"answer": "1", "options": {"top_k": 1, "seed": 2}},
        ),
        ({"text": Q, "label": "x"}, {"prompt_column": "text"}, {"answer": None, "label": "x"}),
        (
            {"prompt": Q, "ground_truth": 1},
            {"prompt_column": "prompt"},
            {"answer": None, "ground_truth": 1},
        ),
    ],
)
def test_a_plain_row_stays_as_a_stored_run_s_digest_has_it(record, options, rest):
    expected = [{"messages": [said("user", Q)], **rest}]
    assert json.dumps(load_prompts([record], **options)) == json.dumps(expected)


def test_rows_can_be_loaded_again_and_copied():
    rows = load_prompts(
        [{"question": Q, "choices": THINGS, "answer": 0}, {"prompt": Q, "answers": ["a", "b"]}]
    )
    assert load_prompts(rows) == rows
    for twin in (pickle.loads(pickle.dumps(rows)), copy.deepcopy(rows)):
        assert twin == rows and twin[0].as_given() == {"question": Q, "answer": 0}


def test_a_template_is_filled_once_and_as_text():
    record = {"Body": "{gold}", "n": 2.0, "meta": {"a": {"b": "x"}}, "gold": {"v": 7}}
    template = r"{body} {n} {meta.a.b} \boxed{} {{n}}"
    assert read(record, prompt_template=template, answer_column="gold.v") == (
        r"{gold} 2 x \boxed{} {n}",
        "7",
    )


@pytest.mark.parametrize("field", ["text.__class__", "text[0]", "text!r", "text:>9", "0", "txt"])
def test_a_template_s_field_is_only_a_column_s_name(field):
    with pytest.raises(ValueError, match=r"names \[.*but the columns are \['text'\]"):
        read({"text": "Hi"}, prompt_template=f"{{text}} {{{field}}}")


def test_a_template_can_place_the_choices_and_finds_the_label():
    record = {"text": Q, "choices": THINGS, "label": 0}
    assert read(record, prompt_template="{choices}\n{text}") == (
        f"A. wood\nB. tin\nC. wool\n{Q}",
        "A",
    )


def test_a_doubtful_template_is_told_or_refused():
    with pytest.warns(UserWarning, match="shows the answer"):
        read({"question": Q, "answer": 1}, prompt_template=r"{question} Use \boxed{answer}.")
    with pytest.warns(UserWarning, match="row 2 has no 'b'"):
        read({"a": "x", "b": "y"}, {"a": "x"}, prompt_template="{a} {b}")
    for options in ({"prompt_template": "Hi"}, {"prompt_template": "{a}", "prompt_column": "a"}):
        with pytest.raises(ValueError, match="must name a column"):
            read({"a": "x"}, **options)


@pytest.mark.parametrize(
    ("columns", "options"),
    [
        ({"scenario": STORY}, {}),
        ({"setup": "Al has 12."}, {}),
        ({"source_text": STORY}, {}),
        ({"background_info": STORY}, {}),
        ({"nums": [12, 5]}, {}),
        ({"equation": "x + 5 = 12", "question": "Solve the equation."}, {}),
        ({"背景": "箱子里有十二个梨，卖掉了五个。"}, {}),
        ({"input": "12 5"}, {}),
        ({"table": [[12, 5]]}, {}),
        ({"left": [12, 5]}, {}),
        ({"text": "12 - 5"}, {}),
        ({"code": "n = 12 - 5"}, {}),
        ({"schema": "pears(n int)"}, {}),
        ({"image": "pears.png"}, {}),
        ({"distractor1": "8"}, {}),
        ({"Incorrect Answer 1": "8"}, {}),
        ({"system_prompt": "You must reply in French only."}, {}),
        ({"choices": THINGS}, {}),
        ({"Body": STORY}, {"prompt_column": "question"}),
        ({"Body": STORY}, {"prompt_template": "Say: {question}"}),
    ],
)
def test_a_part_of_the_question_that_is_left_out_is_told(columns, options):
    with pytest.warns(UserWarning, match=rf"\['{next(iter(columns))}'\] look like part"):
        read({"question": LEFT, "answer": "7", **columns}, **options)


def test_a_conversation_is_never_added_to():
    with pytest.warns(UserWarning, match="'context'"):
        assert read({"messages": [said("user", LEFT)], "context": STORY}) == (LEFT, None)


@pytest.mark.parametrize(
    "opening",
    [
        "Working:\n<think>",
        "<think>\nOkay, so",
        "Answer: ",
        "It is \\boxed{",
        "```python\n",
        "{",
        "Let me solve this step by step.",
    ],
)
def test_an_unfinished_reply_is_a_prefill(opening):
    messages = [said("user", LEFT), said("assistant", opening)]
    assert load_prompts([{"prompt": messages, "answer": 7}]) == [
        {"messages": messages[:1], "answer": "7", "prefill": opening}
    ]
    with pytest.warns(UserWarning, match="read as the start of the reply"):
        row = load_prompts([messages])[0]
    assert (row["answer"], row["prefill"]) == (None, opening)


@pytest.mark.parametrize("reply", ["<think>a</think>7", "```python\n7\n```", ":", "YWI=", "{}"])
def test_a_finished_reply_is_the_answer(reply):
    messages = [said("user", LEFT), said("assistant", reply)]
    assert load_prompts([messages]) == [{"messages": messages[:1], "answer": reply}]


def test_the_data_can_say_whether_a_reply_is_finished():
    def load(text, **more):
        return load_prompts([{"prompt": [said("user", LEFT), said("assistant", text, **more)]}])[0]

    assert load("Well", prefix=True)["prefill"] == "Well"
    assert load("Note:", prefix=False)["answer"] == "Note:"
    with pytest.warns(UserWarning, match="'Well', is read as the answer"):
        load("Well")
    with pytest.warns(UserWarning, match="'The sum is', is read as the answer"):
        load_prompts([[said("user", LEFT), said("assistant", "The sum is")]])


@pytest.mark.parametrize(
    "markup", ["<|im_start|>user\n", "[INST] ", "<start_of_turn>", "<｜User｜>"]
)
def test_a_prompt_that_was_templated_already_is_told(markup):
    with pytest.warns(UserWarning, match="row 1 .*templated twice"):
        load_prompts([markup + Q])
