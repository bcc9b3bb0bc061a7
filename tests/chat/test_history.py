import json

import pytest
import torch
from tensordict import TensorDict

import workbench as wb
from workbench.chat.ragged import column, values

OPENAI = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Weather in Oslo?"},
    {
        "role": "assistant",
        "content": "",
        "reasoning_content": "Look it up.",
        "tool_calls": [
            {
                "id": "c1",
                "type": "function",
                "function": {"name": "f", "arguments": '{"city": "Oslo"}'},
            }
        ],
    },
    {"role": "tool", "content": "Snow", "name": "f", "tool_call_id": "c1"},
    {"role": "assistant", "content": "Snow."},
]


def test_openai_messages_come_back_as_they_went_in():
    history = wb.History(OPENAI)
    assert history[2].tool_calls[0].arguments == {"city": "Oslo"}
    assert history[2].reasoning == "Look it up."
    assert history.to_messages(json_arguments=True) == OPENAI
    assert wb.History(json.loads(json.dumps(history.to_messages()))) == history


def test_other_spellings_of_a_message_are_read():
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    assert wb.History([{"role": "user", "content": parts}]) == wb.History("ab")
    calling = {
        "role": "assistant",
        "content": None,
        "thinking": "hm",
        "tool_calls": [{"name": "f"}],
    }
    assert wb.History([calling])[0] == wb.Message("assistant", "", "hm", (wb.ToolCall("f"),))


@pytest.mark.parametrize(
    ("message", "complaint"),
    [
        ("just text", "'role' and 'content'"),
        ({"content": "a"}, "'role' and 'content'"),
        ({"role": "user"}, "must be text"),
        ({"role": "user", "content": [{"type": "image"}]}, "must be text"),
        ({"role": "assistant", "tool_calls": [{"name": "f", "arguments": "{"}]}, "JSON object"),
        ({"role": "assistant", "tool_calls": [{"name": "f", "arguments": "[1]"}]}, "JSON object"),
        ({"role": "assistant", "tool_calls": [{"arguments": {}}]}, "needs a 'name'"),
    ],
)
def test_a_malformed_message_is_refused(message, complaint):
    with pytest.raises(ValueError, match=complaint):
        wb.History([message])


def test_slices_and_sums_keep_the_tools_and_leave_the_original_alone():
    history = wb.History(OPENAI, tools=[{"name": "f"}])
    assert history[:2] + history[2:] == history != wb.History(OPENAI)
    assert (history + "More?")[-1] == wb.Message("user", "More?")
    assert len(history) == 5 and (history + "More?").tools == history.tools


def test_histories_of_different_lengths_index_stack_and_concatenate():
    short, long = wb.History("Hi"), wb.History(OPENAI)
    chat = wb.ChatHistory(prompt=wb.History.stack([short, OPENAI]), batch_size=[2])
    td = TensorDict(history=chat, batch_size=[2])
    assert td["history"].prompt == td["history", "prompt"] == [short, long]
    assert td["history"].response is None
    assert td[1]["history"].prompt == long
    assert td[torch.tensor([False, True])]["history"].prompt == [long]
    assert torch.cat([td, td[:1]])["history"].prompt == [short, long, short]
    assert torch.stack([td, td], 1)["history"].prompt == [[short, short], [long, long]]


@pytest.mark.parametrize("shape", [(), (6,), (2, 3), (1, 2, 3)])
def test_a_column_gives_back_its_values_even_if_they_are_lists(shape):
    cells = [[i] * i for i in range(torch.Size(shape).numel())]
    assert values(TensorDict(a=column(cells, shape), batch_size=shape), "a") == cells


def test_padding_is_told_by_length_not_by_id():
    rows = [torch.tensor([5, 6, 0]), torch.tensor([0, 1, 2, 3, 4])]
    right, left = wb.pad(rows, value=0), wb.pad(rows, side="left", value=9)
    assert right.values.tolist() == [[5, 6, 0, 0, 0], [0, 1, 2, 3, 4]]
    assert right.attention_mask.int().tolist() == [[1, 1, 1, 0, 0], [1, 1, 1, 1, 1]]
    assert left.values[0].tolist() == [9, 9, 5, 6, 0]
    assert left.attention_mask[0].int().tolist() == [0, 0, 1, 1, 1]
    assert wb.pad([rows, rows, rows]).values.shape == (3, 2, 5)
    with pytest.raises(ValueError, match="1-D tensors"):
        wb.pad(["text"])
    with pytest.raises(ValueError, match="'left' or 'right'"):
        wb.pad(rows, side="middle")


def test_the_notebook_view_shows_every_field_as_text():
    call = wb.ToolCall("<b1>", {"<b2>": "<b3>"})
    history = wb.History(wb.Message("<b4>", "<b5>", "<b6>", (call,)), [{"name": "<b7>"}])
    html = history._repr_html_()
    assert all(f"&lt;b{n}&gt;" in html and f"<b{n}>" not in html for n in range(1, 8))


def test_a_message_or_a_tool_made_by_hand_is_checked_too():
    with pytest.raises(ValueError, match="tool message must be text"):
        wb.Message("tool", 42)
    for tools in ([wb.calculator], "hammer", {"name": "f"}):
        with pytest.raises(ValueError, match="list of JSON schemas"):
            wb.History("Hi", tools)
    listed = wb.Message("assistant", tool_calls=[{"name": "f", "arguments": "{}"}])
    assert listed == wb.Message("assistant", tool_calls=(wb.ToolCall("f"),))
