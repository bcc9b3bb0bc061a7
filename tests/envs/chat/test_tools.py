import asyncio
import functools
import json
import pickle
import threading
from typing import Literal

import pytest
from transformers.utils import get_json_schema

import workbench as wb
from tests.chat.helpers import Scripted, run, stock_format
from workbench.chat.calls import SYNTAXES
from workbench.chat.template import TemplateError
from workbench.envs.chat.tools import tool_schema


def tagged(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def results(replies, tools, template="qwen2_5", **options):
    """The tool messages of a batch in which row i first says replies[i]."""

    def script(prompt):
        row = int(prompt.partition("row ")[2][0])
        return "done" if replies[row] in prompt else replies[row]

    rows = [f"row {i}" for i in range(len(replies))]
    batch = wb.episodes(run(Scripted(script, stock_format(template)), rows, tools=tools, **options))
    return [[m.content for m in history if m.role == "tool"] for history in batch["history"].full]


def book(
    city: str,
    nights: int,
    rate: float | None = None,
    room: Literal["one", "two"] = "one",
    guests: list[str] = (),
):
    """Book a hotel.

    Args:
        city: Where, by its
            English name.
        nights: How long.
        rate: The most to pay.
        room: Beds.
        guests: Who.
    """
    return [city, nights, rate, guests]


def test_a_schema_equals_the_one_transformers_makes():
    assert tool_schema(book) == get_json_schema(book)


def test_a_function_needs_no_docstring_but_a_name_and_json_arguments():
    def bare(x, y: "int" = 1): ...

    def binary(data: bytes): ...

    parameters = tool_schema(functools.partial(bare, y=2))["function"]["parameters"]
    assert parameters["required"] == ["x"] and parameters["properties"]["y"]["type"] == "integer"
    for tools, complaint in [
        ([lambda: 1], "no lambda"),
        ([binary], "cannot write data"),
        ([bare, bare], "name of its own"),
    ]:
        with pytest.raises((TypeError, ValueError), match=complaint):
            wb.ChatEnv(["Hi"], tools=tools)


def test_a_result_goes_to_the_model_and_is_never_trained():
    format = stock_format("qwen2_5")
    script = ["Let me see. " + tagged("calculator", expression="6*7"), "It is 42."]
    episode = wb.episodes(run(Scripted(script, format), tools=[wb.calculator]))[0]
    _, asked, result, _ = episode["history", "full"]
    assert (asked.content, result.content, result.tool_call_id) == (
        "Let me see.",
        "42",
        asked.tool_calls[0].id,
    )
    trained = episode["tokens", "full"][episode["masks", "full"]]
    assert format.tokenizer.decode(trained) == "<|im_end|>".join([*script, ""])


@pytest.mark.parametrize(
    ("reply", "complaint"),
    [
        ('<tool_call>{"name": "note", "argum', "cut off"),
        ('<tool_call>{"name": "note", "argum...', "cut off"),
        ('<tool_call>{"name": "note", "argum</tool_call>', "could not read"),
        ("<tool_call>[1, 2]</tool_call>", "expected an object"),
        ("<tool_call> </tool_call>", "could not read"),
        ("<tool_call>" + "[" * 5000 + "</tool_call>", "could not read"),
        ('<tool_call>{"name": "note", "arguments": null}</tool_call>', "not null"),
        ('<tool_call>{"name": ["note"], "arguments": {}}</tool_call>', "no name"),
        (tagged("other", text="a"), "no tool 'other'; the tools are note"),
        (tagged("two words", text="a"), "no name"),
        (tagged("note"), "needs the argument 'text'"),
        (tagged("note", text="a", more=1), "no argument 'more'"),
        (tagged("note", text=5), "'text' must fit"),
    ],
    ids=lambda value: value[:50],
)
def test_a_bad_call_runs_nothing_and_leaves_other_rows_alone(reply, complaint):
    ran = []

    def note(text: str):
        ran.append(text)
        return "noted"

    [error], good, none = results([reply, tagged("note", text="fine"), "No tool."], [note])
    assert error.startswith("Error: ") and complaint in error
    assert (ran, good, none) == (["fine"], ["noted"], [])


@pytest.mark.parametrize(
    ("template", "reply"),
    [
        (
            "qwen3_coder",
            "<tool_call>\n<function=book>\n<parameter=city>\n7\n</parameter>\n"
            "<parameter=nights>\n7\n</parameter>\n"
            '<parameter=rate>\nNone\n</parameter>\n<parameter=guests>\n["a, b: c"]\n</parameter>'
            "\n</function>\n</tool_call>",
        ),
        (
            "lfm2_2_5",
            "<|tool_call_start|>[book(city='7', nights=7, rate=null, "
            "guests=['a, b: c'])]<|tool_call_end|>",
        ),
        (
            "gemma4",
            '<|tool_call>call:book{city:<|"|>7<|"|>,nights:7,'
            'guests:[<|"|>a, b: c<|"|>]}<tool_call|><|tool_response>',
        ),
        (
            "gptoss",
            "<|channel|>analysis<|message|>hm<|end|><|start|>assistant"
            "<|channel|>commentary to=functions.book "
            '<|constrain|>json<|message|>{"city": "7", "nights": 7, "guests": ["a, b: c"]}<|call|>',
        ),
        (
            "llama3_1",
            '<|python_tag|>{"name": "book", "parameters": '
            '{"city": "7", "nights": 7, "guests": ["a, b: c"]}}<|eom_id|>',
        ),
    ],
    ids=lambda value: value[:12],
)
def test_arguments_arrive_with_their_types(template, reply):
    assert results([reply], [book], template) == [['["7", 7, null, ["a, b: c"]]']]


def test_a_python_call_runs_no_code_and_may_have_a_line_break_in_a_string():
    python = next(syntax for syntax in SYNTAXES if syntax.opener == "<function_calls>")
    _, [call] = python.parse("<function_calls>f(x=len('abc'))</function_calls>", [])
    assert call.error and not call.arguments
    _, [call] = python.parse("<function_calls>[f(x='a\nb')]</function_calls>", [])
    assert call.arguments == {"x": "a\nb"}


def test_every_syntax_can_go_to_another_process():
    assert [s.name for s in pickle.loads(pickle.dumps(SYNTAXES))] == [s.name for s in SYNTAXES]


def test_a_call_inside_reasoning_is_not_run():
    assert results(
        [f"<think>{tagged('calculator', expression='1')}</think>No."], [wb.calculator]
    ) == [[]]


def test_sync_and_async_calls_of_all_rows_run_at_once_inside_a_running_loop():
    barrier = threading.Barrier(4, timeout=60)

    def meet():
        return barrier.wait() >= 0

    async def gather():
        return await asyncio.to_thread(meet)

    async def cell():
        return results([tagged("meet") + tagged("gather")] * 2, [meet, gather], tool_timeout=120)

    assert asyncio.run(cell()) == [["True", "True"]] * 2


def test_a_tool_that_hangs_times_out():
    release = threading.Event()

    def stuck():
        release.wait()

    async def asleep():
        await asyncio.Event().wait()

    got = results([tagged("stuck"), tagged("asleep")], [stuck, asleep], tool_timeout=0.05)
    release.set()
    assert got == [[f"Error: {name} took longer than 0.05 seconds"] for name in ("stuck", "asleep")]


@pytest.mark.parametrize(
    "error",
    [
        KeyError("k"),
        SystemExit(3),
        StopIteration("s"),
        TimeoutError("t"),
        asyncio.CancelledError("c"),
    ],
)
def test_what_a_tool_raises_becomes_its_result(error):
    def fails():
        raise error

    async def fails_later():
        raise error

    [sync], [later] = results([tagged("fails"), tagged("fails_later")], [fails, fails_later])
    assert sync == f"Error: {type(error).__name__}: {error}"
    assert later.startswith("Error: ") and type(error).__name__ in later


def test_a_long_result_is_cut():
    def flood():
        return "x" * 1000

    assert results([tagged("flood")], [flood], max_tool_output=5) == [
        ["xxxxx\n[995 more characters cut]"]
    ]


def test_no_tool_runs_after_the_last_turn():
    ran = []

    def note():
        ran.append(1)

    rollout = run(Scripted([tagged("note")], stock_format("qwen2_5")), tools=[note], max_turns=3)
    assert len(ran) == 2 and wb.episodes(rollout)["truncated"].item()


def test_a_template_that_drops_calls_is_refused_before_sampling():
    policy = Scripted(["a"], stock_format("smollm2"))
    with pytest.raises(TemplateError, match=r"drops tool calls.*inline_tools=True"):
        run(policy, tools=[wb.calculator])
    assert not policy.seen


def test_tools_that_a_row_offers_are_shown_and_a_call_to_one_ends_the_episode():
    schemas, reply = [tool_schema(book)], tagged("book", city="Oslo", nights=1)
    rows = [{"prompt": "Hi", "tools": tools} for tools in (schemas, json.dumps(schemas), None)]
    rows.append(wb.History("Hi", schemas))
    batch = wb.episodes(run(Scripted([reply], stock_format("qwen2_5")), rows))
    assert ["Book a hotel." in text for text in batch["text", "full"]] == [True, True, False, True]
    assert batch["history"].full[0][-1].tool_calls[0].arguments == {"city": "Oslo", "nights": 1}
    assert not batch["truncated"].any()
    with pytest.raises(TemplateError, match="drops tool calls"):
        wb.ChatEnv(["Hi", rows[0]]).bind(stock_format("smollm2"))
