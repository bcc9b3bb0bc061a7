from datetime import datetime

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

import workbench as wb
from tests.chat.helpers import (
    CHATML,
    Scripted,
    byte_tokenizer,
    run,
    says,
    stock_format,
    stock_tokenizer,
)
from workbench.chat.check import check_format
from workbench.chat.template import TemplateError


def episode(*args, **options):
    return wb.episodes(run(*args, **options))[0]


def sentencepiece_tokenizer():
    """Puts a space before the first word, drops it when decoding, and falls back on bytes."""
    words = ["<s>", "</s>", "▁", "a", "b", "▁a", "▁b", *(f"<0x{i:02X}>" for i in range(256))]
    vocabulary = {word: i for i, word in enumerate(words)}
    core = Tokenizer(models.BPE(vocabulary, [("▁", "a"), ("▁", "b")], byte_fallback=True))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [
        decoders.Replace("▁", " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", 1, 0),
    ]
    core.decoder = decoders.Sequence(steps)
    core.add_special_tokens(["<s>", "</s>"])
    core.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 0)]
    )
    template = (
        "<s>{% for m in messages %}"
        "{{ '[' + m.content + ']' if m.role == 'user' else m.content + '</s>' }}{% endfor %}"
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def test_sentencepiece_gains_and_loses_no_space_in_mid_sequence():
    tokenizer = sentencepiece_tokenizer()
    reply = [*tokenizer.convert_tokens_to_ids(["▁a", "▁b"]), tokenizer.eos_token_id]
    got = episode(Scripted([reply], wb.ChatFormat(tokenizer)), ["a"], user=says("b</s>a é"))
    assert got["text", "full"] == "<s>[a] a b</s>[b</s>a é] a b</s>"
    assert tokenizer.decode(got["tokens", "full"]) == got["text", "full"]
    assert got["tokens", "full"].tolist().count(tokenizer.eos_token_id) == 2


@pytest.mark.parametrize("make", [byte_tokenizer, sentencepiece_tokenizer])
def test_a_character_spread_over_tokens_belongs_to_the_last_of_them(make):
    tokenizer = make()
    codec = wb.ChatFormat(tokenizer).codec
    ids = codec.encode("x日yé", after="\n").ids
    assert (codec.decode(ids).text, codec.decode(ids).ends) == ("x日yé", [1, 1, 1, 2, 3, 3, 4])
    assert codec.decode(ids[:2]).ends[-1] == len(codec.decode(ids[:2]).text)


@pytest.mark.parametrize("template", [CHATML, "{{ bos_token }}" + CHATML])
def test_every_kind_of_prompt_has_exactly_one_bos(template):
    tokenizer = byte_tokenizer(template, bos="<s>", add_bos=True)
    policy = Scripted(["a"], wb.ChatFormat(tokenizer))
    run(policy, ["Hi", {"text": "Hi"}, {"text": "<s>Hi"}], user=says("More"))
    for prompt in (*policy.seen[0], *policy.seen[1]):
        assert (prompt == tokenizer.bos_token_id).nonzero().flatten().tolist() == [0]


def test_a_reply_keeps_its_own_ids_and_the_newline_after_it_is_not_trained():
    tokenizer = byte_tokenizer()
    a, b, ab, newline = tokenizer.convert_tokens_to_ids(["a", "b", "ab", "Ċ"])
    assert tokenizer.encode("ab") == [ab]
    policy = Scripted([[a, b, 0]])
    got = episode(policy, user=says("More"))
    start = len(policy.seen[0][0])
    opener = tokenizer.convert_tokens_to_ids("<|im_start|>")
    assert got["tokens", "full"][start : start + 5].tolist() == [a, b, 0, newline, opener]
    assert got["masks", "full"][: start + 5].tolist() == [False] * start + [True] * 3 + [False] * 2


def test_a_reply_that_was_cut_off_is_closed_by_untrained_tokens():
    got = episode(Scripted(["abc...", "d"], stock_format("cohere2")), user=says("More"))
    assert (
        "abc...<|END_RESPONSE|><|END_OF_TURN_TOKEN|><|START_OF_TURN_TOKEN|>" in got["text", "full"]
    )
    trained = stock_format("cohere2").tokenizer.decode(got["tokens", "full"][got["masks", "full"]])
    assert trained == "abc...d<|END_OF_TURN_TOKEN|>"


def test_the_sampled_stop_is_kept_and_the_next_role_still_opens():
    qwen = episode(Scripted(["a<|endoftext|>"], stock_format("qwen2_5")), user=says("More"))
    assert "a<|endoftext|>\n<|im_start|>user\nMore" in qwen["text", "full"]
    glm = episode(Scripted(["a<|observation|>"], stock_format("glm4moe")), user=says("More"))
    assert "a<|observation|><|user|>\nMore" in glm["text", "full"]


def test_reasoning_that_the_template_would_drop_stays_in_the_tokens():
    format = stock_format("qwen3")
    policy = Scripted(["<think>\nadd them\n</think>\n\n7"], format)
    got = episode(policy, user=says("Sure?"))
    history = got["history", "full"]
    assert format.prompt(history[:3]).text.count("add them") == 0
    assert format.tokenizer.decode(policy.seen[1][0]).count("add them") == 1
    assert (history[1].reasoning, history[1].content) == ("add them", "7")


@pytest.mark.parametrize("name", ["deepseek_r1_distill", "olmo3_think", "qwen3_5_think"])
def test_a_thought_that_the_prompt_opened_is_stored_with_one_pair_of_tags(name):
    got = episode(Scripted(["add them</think>7"], stock_format(name)))
    assert got["response"] == "<think>add them</think>7"
    assert got["history", "full"][-1] == wb.Message("assistant", "7", "add them")
    turn = got["text", "full"].rpartition("Hi")[2]
    assert (turn.count("<think>"), turn.count("</think>")) == (1, 1)


def test_a_plain_text_prompt_can_open_a_thought_too():
    policy = Scripted(["add them</think>7", r"\boxed{7}, or..."])
    replies = [episode(policy, [{"text": "Q: 3 + 4? A: <think>"}])["response"] for _ in range(2)]
    assert replies == ["<think>add them</think>7", r"<think>\boxed{7}, or..."]


def test_a_thought_that_never_closes_is_no_answer():
    reply = episode(Scripted(["7, or..."], stock_format("qwen3_5_think")))["history", "full"][-1]
    assert (reply.reasoning, reply.content, reply.text) == ("7, or...", "", "<think>7, or...")


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        (
            "gptoss",
            "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final<|message|>7",
        ),
        ("mistral_large_4", "[THINK]hm[/THINK]7"),
        ("gemma4_v5", "<|channel>thought\nhm\n<channel|>7<turn|>"),
        (
            "inkling",
            "<|content_thinking|>hm<|end_message|><|message_model|><|content_text|>7<|end_message|>",
        ),
    ],
)
def test_reasoning_is_read_in_the_templates_own_markup(name, reply):
    got = episode(Scripted([reply], stock_format(name)))
    assert got["history", "full"][-1] == wb.Message("assistant", "7", "hm")
    assert got["response"].replace("\n", "") == "<think>hm</think>7"


def test_tags_that_are_tokens_but_not_special_stay_text_in_a_users_message():
    tokenizer = byte_tokenizer("{# <tool_response> #}" + CHATML, markup=["<tool_response>", "  "])
    tag, spaces = tokenizer.convert_tokens_to_ids(["<tool_response>", "  "])
    ids = wb.ChatFormat(tokenizer).prompt(wb.History("<tool_response>  x")).ids
    assert tag not in ids and spaces in ids


def test_the_clock_stands_still_and_survives_a_resume():
    first, second = (wb.ChatFormat(stock_tokenizer("llama3_2")) for _ in range(2))
    first.template.now = datetime(2001, 2, 3)
    env, resumed = wb.ChatEnv(["Hi"]), wb.ChatEnv(["Hi"])
    env.bind(first)
    resumed.load_state_dict(env.state_dict())
    resumed.bind(second)
    assert "Today Date: 03 Feb 2001" in env.reset()["text", "prompt"][0]
    assert "Today Date: 03 Feb 2001" in resumed.reset()["text", "prompt"][0]


def test_template_arguments_reach_the_template():
    format = wb.ChatFormat(stock_tokenizer("qwen3"), template_args={"enable_thinking": False})
    assert format.prompt(wb.History("Hi")).text.endswith("</think>\n\n")


@pytest.mark.parametrize(("name", "closer"), [("phi3", "<|end|>"), ("gemma3", "<end_of_turn>")])
def test_a_closing_token_that_the_checkpoint_forgot_becomes_a_stop(name, closer):
    format = wb.ChatFormat(stock_tokenizer(name))
    assert format.tokenizer.convert_tokens_to_ids(closer) in format.stop_ids
    assert check_format(format)[1].status == "note" and closer in check_format(format)[1].detail


def test_a_template_with_no_known_end_of_turn_fails_the_check_and_is_refused():
    format = wb.ChatFormat(stock_tokenizer("glm4moe"))
    assert check_format(format)[1].status == "fail"
    with pytest.raises(TemplateError, match="no known end"):
        wb.ChatEnv(["Hi"], user=says()).bind(format)


def test_a_template_that_silently_drops_a_role_is_refused():
    format = wb.ChatFormat(
        byte_tokenizer(CHATML.replace("in messages", "in messages if m.role != 'system'"))
    )
    with pytest.raises(
        TemplateError, match=r"prompts\[0\].*drops system messages.*first user message"
    ):
        wb.ChatEnv(["Hi"], system="Be brief.").bind(format)


def test_the_check_of_a_base_model_is_a_note_and_of_a_double_bos_a_failure():
    findings = check_format(wb.ChatFormat(byte_tokenizer(None)))
    assert [(f.name, f.status) for f in findings] == [
        ("template", "note"),
        ("stop ids", "ok"),
        ("pad", "ok"),
        ("BOS", "ok"),
    ]
    twice = wb.ChatFormat(byte_tokenizer("<s><s>" + CHATML, bos="<s>"))
    assert [f.name for f in check_format(twice) if f.status == "fail"] == ["BOS"]


def test_a_tokenizers_response_template_reads_a_syntax_that_is_not_built_in():
    template = (
        "{{ tools | tojson }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
        "{% for c in m.tool_calls %}(({{ c.function | tojson }})){% endfor %}"
        "<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    tokenizer = byte_tokenizer(template)
    with pytest.raises(TemplateError, match="no known syntax"):
        run(Scripted(["a"], wb.ChatFormat(tokenizer)), tools=[wb.calculator])
    calls = {"open": "((", "close": "))", "repeats": True, "content": "json"}
    tokenizer.response_template = {
        "start_anchor": "<|im_start|>assistant\n",
        "fields": {"tool_calls": calls, "content": {"close": "<|im_end|>", "content": "text"}},
    }
    script = ['(({"name": "calculator", "arguments": {"expression": "6*7"}}))', "(({broken))", "42"]
    history = episode(Scripted(script, wb.ChatFormat(tokenizer)), tools=[wb.calculator])[
        "history", "full"
    ]
    assert [m.content[:5] for m in history if m.role == "tool"] == ["42", "Error"]


def test_a_template_swapped_in_later_is_refused_until_the_format_is_made_again():
    policy = Scripted(["a"], wb.ChatFormat(byte_tokenizer(None)))
    policy.format.tokenizer.chat_template = CHATML
    with pytest.raises(TemplateError, match="was changed after"):
        run(policy)
    policy.format = wb.ChatFormat(policy.format.tokenizer)
    assert wb.replies(run(policy)) == ["a"]


def test_a_template_with_no_place_for_a_reply_is_refused_at_set_up():
    format = wb.ChatFormat(byte_tokenizer("{{ messages[0].content }}"))
    with pytest.raises(TemplateError, match="drops assistant messages"):
        wb.ChatEnv(["Hi"]).bind(format)
