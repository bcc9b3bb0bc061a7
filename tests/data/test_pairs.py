import csv
import json

import pandas
import pytest

import workbench as wb
from workbench.data.pairs import load_conversations, load_pairs

pytestmark = pytest.mark.filterwarnings("error")


def user(text):
    return {"role": "user", "content": text}


def bot(text, **more):
    return {"role": "assistant", "content": text, **more}


def shared(*texts):
    return [{"from": ("human", "gpt")[i % 2], "value": text} for i, text in enumerate(texts)]


SYSTEM = {"role": "system", "content": "Be brief."}
ASKED = [user("Hi"), bot("Hello"), user("2 + 2?")]
SCRIPT = "\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: 2 + 2?\n\nAssistant:"
GOOD, BAD = "It is 4.", "It is 5."
PLAIN = {"prompt": "2 + 2?", "chosen": GOOD, "rejected": BAD}
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 2}}}


def written(tmp_path, rows, suffix):
    path = tmp_path / f"data.{suffix}"
    if suffix == "jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    elif suffix == "parquet":
        pandas.DataFrame(rows).to_parquet(path)
    else:
        with path.open("w", newline="") as file:
            table = csv.writer(file)
            table.writerow(rows[0])
            for row in rows:
                table.writerow(v if isinstance(v, str) else json.dumps(v) for v in row.values())
    return path


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        (PLAIN, ASKED[2:]),
        ({"prompt": ASKED, "chosen": [bot(GOOD)], "rejected": [bot(BAD)]}, ASKED),
        ({"chosen": [*ASKED, bot(GOOD)], "rejected": [*ASKED, bot(BAD)]}, ASKED),
        (
            {
                "prompt": "2 + 2?",
                "messages": [*ASKED, bot(GOOD)],
                "chosen": [*ASKED, bot(GOOD)],
                "rejected": [*ASKED, bot(BAD)],
            },
            ASKED,
        ),
        (
            {
                "conversations": shared("Hi", "Hello", "2 + 2?"),
                "chosen": {"from": "gpt", "value": GOOD},
                "rejected": {"from": "gpt", "value": BAD},
            },
            ASKED,
        ),
        ({"chosen": shared("2 + 2?", GOOD), "rejected": shared("2 + 2?", BAD)}, ASKED[2:]),
        ({"chosen": f"{SCRIPT} {GOOD}", "rejected": f"{SCRIPT} {BAD}"}, ASKED),
        (PLAIN | {"prompt": SCRIPT}, ASKED),
        (
            {"chosen": [ASKED[2], bot(GOOD, id=1)]}
            | {"rejected": [ASKED[2] | {"id": 2}, bot(BAD, id=3)]},
            ASKED[2:],
        ),
        (
            {"system": "Be brief.", "Question": "2 + 2?", "Chosen": GOOD, "Rejected": BAD},
            [SYSTEM, ASKED[2]],
        ),
        (
            {"instruction": "Add.", "input": "2, 2", "chosen_response": GOOD}
            | {"rejected_response": BAD},
            [user("Add.\n\n2, 2")],
        ),
    ],
)
def test_each_shape_gives_the_same_pair(tmp_path, row, prompt, suffix):
    pairs = load_pairs(written(tmp_path, [row], suffix))
    assert pairs == [{"prompt": prompt, "chosen": GOOD, "rejected": BAD}]
    assert load_pairs(pairs) == pairs


@pytest.mark.parametrize(
    "reply", ["    return 1\n", '{"from": "Rome", "to": "Oslo"}', "User: Hi\nAssistant: Yo", ""]
)
def test_a_reply_stays_as_it_was_written(reply):
    assert load_pairs([PLAIN | {"rejected": reply}])[0]["rejected"] == reply


def test_a_reply_keeps_its_tool_calls_and_the_tools():
    row = PLAIN | {"chosen": [bot("", tool_calls=[CALL])], "tools": [{"name": "add"}]}
    [pair] = load_pairs([row])
    assert (pair["chosen"], pair["tools"]) == (row["chosen"][0], row["tools"])


def test_texts_with_no_speakers_are_cut_at_their_last_common_line_with_a_warning():
    row = {"chosen": f"Add.\n2 + 2?\n{GOOD}", "rejected": f"Add.\n2 + 2?\n{BAD}"}
    with pytest.warns(UserWarning, match="common beginning"):
        assert load_pairs([row]) == [PLAIN | {"prompt": [user("Add.\n2 + 2?")]}]


@pytest.mark.parametrize(
    ("row", "why"),
    [
        (PLAIN | {"rejected": GOOD}, "are the same"),
        ({"chosen": [*ASKED, bot(GOOD)], "rejected": [ASKED[2], bot(BAD)]}, "differ in more"),
    ],
)
def test_pairs_that_teach_nothing_are_left_out_and_counted(row, why):
    with pytest.warns(UserWarning, match=f"{why}.* 2, from row 2"):
        assert len(load_pairs([PLAIN, row, row])) == 1
    with pytest.raises(ValueError, match=f"nothing to train on.*{why}"):
        load_pairs([row])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (PLAIN | {"rejected": None}, "both 'chosen' and 'rejected'"),
        ({"task": "2 + 2?", "chosen": "4", "rejected": "5"}, r"\['task'\].*prompt_column"),
        (PLAIN | {"prompt": " "}, "has no prompt. Fill it in"),
        (PLAIN | {"rejected": ["5", "6"]}, "Give one text"),
    ],
)
def test_a_pair_that_cannot_be_read_is_refused_with_its_line(tmp_path, row, message):
    with pytest.raises(ValueError, match=f"data.jsonl: line 2 .*{message}"):
        load_pairs(written(tmp_path, [PLAIN, row], "jsonl"))


def test_the_prompt_may_be_named_or_made_of_columns():
    row = {"task": "2 + 2", "chosen": GOOD, "rejected": BAD}
    assert load_pairs([row], prompt_column="task")[0]["prompt"] == [user("2 + 2")]
    assert load_pairs([row], prompt_template="{task}?")[0]["prompt"] == [user("2 + 2?")]


WORKED = "2 + 2 = 4, so the sum is 4.\n#### 4"
EXAMPLES = [
    ({"messages": [*ASKED, bot(WORKED)]}, ASKED),
    ({"messages": [*ASKED, bot(WORKED)], "answer": "4"}, ASKED),
    ({"conversations": shared("2 + 2?", WORKED), "system": "Be brief."}, [SYSTEM, ASKED[2]]),
    ({"prompt": "2 + 2?", "completion": WORKED}, ASKED[2:]),
    ({"prompt": ASKED, "completion": [bot(WORKED)]}, ASKED),
    ({"instruction": "Add.", "input": "2, 2", "output": WORKED}, [user("Add.\n\n2, 2")]),
    ({"question": "2 + 2?", "answer": WORKED}, ASKED[2:]),
    ({"question": "2 + 2?", "answer": WORKED, "final_answer": "4"}, ASKED[2:]),
    ({"problem": "2 + 2?", "solution": WORKED, "answer": "4"}, ASKED[2:]),
    ({"problem": "2 + 2?", "generated_solution": WORKED, "expected_answer": "4"}, ASKED[2:]),
]


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
@pytest.mark.parametrize(("row", "prompt"), [*EXAMPLES, ({"text": f"{SCRIPT} {WORKED}"}, ASKED)])
def test_each_shape_of_example_keeps_its_whole_reply(tmp_path, row, prompt, suffix):
    rows = load_conversations(written(tmp_path, [row], suffix))
    assert rows == [{"messages": [*prompt, bot(WORKED)]}]
    assert load_conversations(rows) == rows


@pytest.mark.parametrize(("row", "prompt"), EXAMPLES)
def test_rows_of_load_prompts_keep_their_whole_reply(row, prompt):
    assert load_conversations(wb.load_prompts([row])) == [{"messages": [*prompt, bot(WORKED)]}]


@pytest.mark.parametrize(
    ("row", "reply"),
    [
        ({"question": "Sum?", "choices": ["x", "y", "z"], "answer": 0}, bot("A")),
        ({"question": "Sum?", "answers": ["four", "4"]}, bot("four")),
        ({"messages": [user("Sum?"), bot("Answer: ")], "answer": "4"}, bot("Answer: 4")),
        ([user("Sum?"), bot("", tool_calls=[CALL])], bot("", tool_calls=[CALL])),
        (wb.History("Sum?") + wb.Message("assistant", "4", "So"), bot("4", reasoning_content="So")),
    ],
)
def test_the_reply_is_what_the_prompt_asks_for(row, reply):
    assert load_conversations([row])[0]["messages"][1:] == [reply]


@pytest.mark.parametrize(
    ("row", "doubt"),
    [
        ({"question": "Sum?", "rationale": "Add them.", "answer": "4"}, "'rationale' is not"),
        ({"messages": [user("Hi"), bot("No", weight=0), *ASKED[2:], bot("4")]}, "weight 0"),
        ({"prompt": "Sum?", "completion": "5", "label": False}, "label false"),
    ],
)
def test_what_may_be_trained_wrongly_gets_a_warning(row, doubt):
    with pytest.warns(UserWarning, match=doubt):
        load_conversations([EXAMPLES[0][0], row])


def test_an_example_with_no_reply_is_refused_until_its_column_is_named():
    rows = [{"prompt": "Sum?", "said": "4"}]
    with pytest.raises(ValueError, match=r"row 1 has no reply.*answer_column"):
        load_conversations(rows)
    assert load_conversations(rows, answer_column="said")[0]["messages"][-1] == bot("4")
