"""A conversation goes on in the same way whether or not its middle is rendered."""

import pytest

import workbench as wb
from tests.chat.helpers import CHATML, STOCK, byte_tokenizer, stock_format
from workbench.chat.history import History, Message, ToolCall
from workbench.chat.template import TemplateError, probe_tool


def conversation(tools, ids=True):
    history = History([Message("system", "S"), Message("user", "U")], [probe_tool("f")] * tools)
    for turn, count in enumerate([0, 0, 1, 0, 2, 1, 0, 0, 1, 0]):
        named = (f"call{turn}{n:04}" if ids else None for n in range(count * tools))
        calls = tuple(ToolCall("f", {"word": "w"}, name) for name in named)
        history += Message("assistant", "" if calls else f"A{turn}", tool_calls=calls)
        said = Message("user", "/no_think" if turn == 1 else f"U{turn}")
        answer = History([Message("tool", f"R{turn}")] * len(calls) or said)
        yield history, answer
        history += answer


def both_ways(format, turns, monkeypatch):
    def follow(history, answer):
        try:
            return format.follow(history, answer, None)
        except TemplateError:
            return None

    quick = [follow(*turn) for turn in turns]
    with monkeypatch.context() as patch:
        patch.setattr(format.template, "reach", None)
        whole = [follow(*turn) for turn in turns]
    end = [*whole, None].index(None) + 1  # A rollout stops at the first refusal.
    return quick[:end], whole[:end]


def test_every_local_stock_template_goes_on_as_it_does_with_the_whole_history(monkeypatch):
    local = [name for name in STOCK if stock_format(name).template.reach]
    assert len(local) == 19  # As docs/templates.md says.
    assert {"smollm2", "qwen2_5", "llama3_2"} <= set(local) and "qwen3" not in local
    for name in local:
        for tools, inline in [(False, False), (True, False), (True, True)]:
            monkeypatch.setattr(stock_format(name), "inline_tools", inline)
            turns = list(conversation(tools))
            quick, whole = both_ways(stock_format(name), turns, monkeypatch)
            assert quick == whole and (None not in whole or (tools and not inline)), name


def with_extra(each="", before="", after=""):
    source = CHATML.replace("{{ m.content }}", "{% if m.role == 'user' %}" + each + "{% endif %}@")
    return before + source.replace("@", "{{ m.content }}") + after


FAR_SIGHTED = [
    with_extra("{{ loop.index }}"),
    with_extra("{{ loop.index0 == 21 }}"),
    with_extra("{{ loop.cycle(1, 2, 3) }}"),
    with_extra("{{ messages | length }}"),
    with_extra("{{ messages[5] is defined and messages[5].content }}"),
    with_extra("{% set outer = loop %}{% for _ in 'a' %}{{ outer.index }}{% endfor %}"),
    with_extra("{% for n in [loop.index] %}{{ n }}{% endfor %}"),
    with_extra("{% for _ in 'abcdefg' %}{{ loop.last and messages[loop.index0 - 1] }}{% endfor %}"),
    with_extra("{% set s.n = s.n + 1 %}{{ s.n }}", "{% set s = namespace(n=0) %}"),
    with_extra("{{ c.next() }}", "{% set c = cycler(1, 2, 3) %}"),
    with_extra("{{ numbers | first }}", "{% set numbers = range(99) | select %}"),
    with_extra("{{ n() }}", "{% macro n() %}{{ messages | length }}{% endmacro %}"),
    with_extra("{{ rest | length }}", "{% set all = messages %}{% set rest = all[1:] %}"),
    with_extra(after="{% for m in messages %}{{ '!' if '/no_think' in m.content }}{% endfor %}"),
    with_extra(after="{{ '/no_think' in messages | map(attribute='content') }}"),
]


@pytest.mark.parametrize("source", FAR_SIGHTED)
def test_a_template_that_counts_or_looks_back_gets_the_whole_history(source, monkeypatch):
    format, turns = wb.ChatFormat(byte_tokenizer(source)), list(conversation(False))
    quick, whole = both_ways(format, turns, monkeypatch)
    assert quick == whole and None not in whole
    format.template.reach = 1  # Each of these would be wrong if it were taken for local.
    assert both_ways(format, turns, monkeypatch)[0] != whole


def test_calls_that_are_named_after_their_place_keep_their_names(monkeypatch):
    format = wb.ChatFormat(
        byte_tokenizer(
            stock_format("qwen2_5").template.source.replace(
                "{{- message.content }}", "{{- message.tool_call_id ~ message.content }}"
            )
        )
    )
    quick, whole = both_ways(format, list(conversation(True, ids=False)), monkeypatch)
    assert format.template.reach and quick == whole and "c00019000R8" in whole[8].text


def test_a_late_turn_renders_no_more_than_an_early_one(monkeypatch):
    format, sizes = wb.ChatFormat(byte_tokenizer()), []
    render = format.template.render
    format.ending()
    monkeypatch.setattr(
        format.template, "render", lambda h, **more: sizes.append(len(h)) or render(h, **more)
    )
    for turn in conversation(False):
        format.follow(*turn, None)
    assert max(sizes) == 6
