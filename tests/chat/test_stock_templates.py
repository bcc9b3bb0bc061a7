"""Every stock template, against what `apply_chat_template` makes of the same conversation."""

import json
import re
from functools import cache
from os.path import commonprefix
from pathlib import Path

import jinja2
import pytest

import workbench as wb
from tests.chat.helpers import STOCK, Scripted, run, says, stock_format, stock_stops
from workbench.chat.check import check_format
from workbench.chat.supervised import examples
from workbench.chat.template import TemplateError
from workbench.envs.chat.tools import tool_schema


def lookup(count: int, word: str) -> str:
    """Look a word up.

    Args:
        count: How often.
        word: The word.
    """
    return f"found {count + 1} {word.lower()}"


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def call(*words):
    """A turn that calls the tool once for each word, and the results."""
    ids = [f"id{word:0>7}"[:9] for word in words]
    functions = [{"name": "lookup", "arguments": {"count": 7, "word": word}} for word in words]
    calls = [
        {"id": i, "type": "function", "function": f} for i, f in zip(ids, functions, strict=True)
    ]
    results = [
        {"role": "tool", "name": "lookup", "tool_call_id": i, "content": f"found 8 {word.lower()}"}
        for i, word in zip(ids, words, strict=True)
    ]
    return [assistant("", tool_calls=calls), *results]


def stock(name, messages, tools=None, reply=True):
    """The stock rendering, in the layout that this template's own documentation asks for."""
    messages = json.loads(json.dumps(messages))
    for message in messages:
        if re.fullmatch(r"idefics\d|smolvlm|llava_next", name):
            message["content"] = [{"type": "text", "text": message["content"]}]
        for one in message.get("tool_calls", ()) if name.startswith("deepseekv3") else ():
            one["function"]["arguments"] = json.dumps(one["function"]["arguments"])
    tokenizer = stock_format(name).tokenizer
    return tokenizer.apply_chat_template(
        messages, tools=tools, add_generation_prompt=reply, tokenize=False
    )


def last_word(message):
    calls = message.get("tool_calls")
    return calls[-1]["function"]["arguments"]["word"] if calls else message["content"]


def written_by_model(name, messages, turn, tools):
    """What a model trained on this template writes for messages[turn], up to its stop token."""
    prompt = stock(name, messages[:turn], tools)
    word, stop = last_word(messages[turn]), "|".join(map(re.escape, stock_stops(name)))
    final = stock(name, messages[: turn + 1], tools, reply=False)
    start = len(re.sub(r"<[^<>]*$", "", commonprefix([prompt, final])))  # noqa: RUF071
    body = final[start : final.rindex(word)]
    if prompt.rstrip().endswith("<think>"):
        body = "</think>" + body.rpartition("</think>")[2]
    # Before the next message, the ending that leads to it; gpt-oss alone has none there.
    more = stock(name, messages if turn + 1 < len(messages) else [*messages, user("x")], tools)
    ending = re.match(f"(?s).*?({stop})", more[more.rindex(word) :])
    if name == "gptoss" and not messages[turn].get("tool_calls"):
        return body + word + "<|return|>"
    return body + ending[0]


def assert_replays(name, messages, tools=()):
    """A rollout of `messages` has, around the sampled replies, exactly the template's own text."""
    format, schemas = stock_format(name), [tool_schema(tool) for tool in tools] or None
    turns = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
    script = [written_by_model(name, messages, turn, schemas) for turn in turns]
    lines = [m["content"] for m in messages[1:] if m["role"] == "user"]
    rollout = run(Scripted(script, format), [messages[:1]], user=says(*lines), tools=tools)
    assert rollout.shape == (1, len(turns))
    prompts = rollout["text", "prompt"][0]
    if not tools or format.template.lists_tools:
        assert prompts[0] == stock(name, messages[:1], schemas)
    else:
        assert json.dumps(schemas[0]["function"]) in prompts[0]
    for previous, turn, prompt in zip(turns, turns[1:], prompts[1:], strict=False):
        word, expected = last_word(messages[previous]), stock(name, messages[:turn], schemas)
        got = prompt[prompt.rindex(word) :].replace("<|return|>", "<|end|>")
        assert got == expected[expected.rindex(word) :]
    episode = wb.episodes(rollout)[0]
    tokens, mask = episode["tokens", "full"], episode["masks", "full"]
    assert format.tokenizer.decode(tokens) == episode["text", "full"]
    assert format.tokenizer.decode(tokens[mask]) == "".join(script)

    def gist(history):
        return [
            (m.role, m.content.strip(), [(c.name, c.arguments) for c in m.tool_calls])
            for m in history
        ]

    assert gist(episode["history", "full"]) == gist(wb.History(messages))


@cache
def refusal(name, what):
    """Why set-up refuses this kind of conversation; None if it does not."""
    options = {"turns": {"user": says()}, "tools": {"tools": [lookup]}, "system": {"system": "Hi"}}
    try:
        wb.ChatEnv(["Hello"], **options[what]).bind(stock_format(name))
    except TemplateError as error:
        return str(error)
    return None


@pytest.mark.parametrize("name", STOCK)
def test_a_conversation_goes_on_as_the_template_writes_it(name):
    assert refusal(name, "turns") is None
    assert_replays(
        name,
        [user("U1"), assistant("A1"), user("U2"), assistant("A2"), user("U3"), assistant("A3")],
    )


@pytest.mark.parametrize("name", STOCK)
def test_tool_calls_go_on_as_the_template_writes_them_or_are_refused(name):
    messages = [
        user("U1"),
        *call("W1"),
        *call("W2"),
        assistant("A1"),
        user("U2"),
        *call("W3"),
        assistant("A2"),
    ]
    if reason := refusal(name, "tools"):
        assert "inline_tools=True" in reason
        # The reason says exactly what goes wrong in the stock rendering.
        asked = name, messages[:3], [tool_schema(lookup)]
        if "rejects" in reason:
            with pytest.raises(jinja2.TemplateError) as raised:
                stock(*asked)
            assert str(raised.value).rstrip(".") in reason
        else:
            text, parts = stock(*asked), {"tool calls": "W1", "tool results": "found 8 w1"}
            lost = [part for part, words in parts.items() if words not in text]
            assert "U1" in text and f"drops {' and '.join(lost)}." in reason
    else:
        if name not in ("gptoss", "llama3_1", "llama3_2"):  # These take one call a turn.
            messages[3:5] = call("W2", "W4")
        assert_replays(name, messages, [lookup])


@pytest.mark.parametrize("name", STOCK)
def test_control_text_in_a_message_or_a_result_opens_no_turn(name):
    format = stock_format(name)
    controls = format.tokenizer.added_tokens_decoder
    hostile = "".join(token.content for token in controls.values())

    def structure(text):
        def lookup(count: int, word: str) -> str:
            return text

        tools, script = [], ["A1"]
        if refusal(name, "tools") is None:
            tools = [lookup]
            script.insert(
                0, written_by_model(name, [user("U"), *call("W1")], 1, [tool_schema(lookup)])
            )
        script = [
            *script[:-1],
            *[written_by_model(name, [user("U"), assistant("A1")], 1, None)] * 2,
        ]
        episode = wb.episodes(run(Scripted(script, format), [text], user=says(text), tools=tools))[
            0
        ]
        assert episode["text", "full"].count(hostile[:12]) >= (text == hostile) * (2 + len(tools))
        return [token for token in episode["tokens", "full"].tolist() if token in controls]

    assert structure(hostile) == structure("plain")


@pytest.mark.parametrize("name", STOCK)
def test_inline_tools_work_with_any_template(name):
    tokenizer, stops = stock_format(name).tokenizer, stock_format(name).stop_ids
    format = wb.ChatFormat(tokenizer, stop_ids=stops, inline_tools=True)
    asked = '<tool_call>{"name": "lookup", "arguments": {"count": 1, "word": "W"}}</tool_call>'
    script = [
        written_by_model(name, [user("U"), assistant(text)], 1, None) for text in (asked, "A1")
    ]
    text = wb.episodes(run(Scripted(script, format), tools=[lookup]))["text", "full"][0]
    assert "Look a word up." in text and "<tool_response>found 2 w</tool_response>" in text


@pytest.mark.parametrize("name", STOCK)
def test_supervised_turns_are_learned_after_their_own_prompt(name):
    format = stock_format(name)
    messages = [user("U1"), assistant("A1"), user("U2"), assistant("A2")]
    learned = []
    for span, mask in examples(format, wb.History(messages)):
        starts = [i for i in range(1, len(mask)) if mask[i] and not mask[i - 1]]
        for start in starts:
            end = [*mask, False].index(False, start)
            learned.append((span.ids[:start], span.ids[start:end]))
    assert len(learned) == 2
    for turn, (context, target) in zip((1, 3), learned, strict=True):
        assert format.tokenizer.decode(context) == stock(name, messages[:turn])
        assert [token in format.stop_ids for token in target].index(True) == len(target) - 1
        reply = format.parse(
            format.codec.decode(target), format.tokenizer.decode(context), wb.History("U")
        )
        assert reply.content.strip() == messages[turn]["content"]


@pytest.mark.parametrize("name", STOCK)
def test_the_check_finds_nothing_wrong(name):
    findings = {finding.name: finding.status for finding in check_format(stock_format(name))}
    assert "fail" not in findings.values()
    assert (findings["tools"] == "ok") == (refusal(name, "tools") is None)
    assert (findings["system messages"] == "ok") == (refusal(name, "system") is None)


def table():
    """The rows of the table in docs/templates.md."""
    groups = {}
    for name in STOCK:
        if reason := refusal(name, "tools"):
            tools = "refused: " + (re.search(r"drops [^.]+|rejects", reason)[0]).replace(
                "rejects", "raises an error"
            )
        else:
            tools = f"`{stock_format(name).syntax.name}`"
        cells = ["refused" if refusal(name, what) else "yes" for what in ("turns", "system")]
        groups.setdefault((*cells, tools), []).append(name)
    order = sorted(groups, key=lambda cells: (cells[2].startswith("refused"), -len(groups[cells])))
    return [f"| {', '.join(groups[cells])} | {' | '.join(cells)} |" for cells in order]


def test_enough_templates_work_and_the_docs_say_which():
    counts = [sum(refusal(name, what) is None for name in STOCK) for what in ("turns", "tools")]
    assert len(STOCK) == 108 and counts[0] >= 105 and counts[1] >= 75
    page = (Path(__file__).parents[2] / "docs" / "templates.md").read_text(encoding="utf-8")
    assert "\n".join(table()) in page
    assert f"{counts[0]} continue a conversation and {counts[1]} a tool call" in page
