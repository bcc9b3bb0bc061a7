import pytest
import torch

import workbench as wb
from tests.chat.helpers import STOCK, Scripted, byte_tokenizer, run, says, stock_format
from tests.chat.test_stock_templates import assistant, call, lookup, user, written_by_model
from workbench.envs.chat.tools import tool_schema


def test_the_three_ways_give_the_same_untrained_start_and_a_reward_sees_the_whole_reply():
    heard = []

    def score(response, history, response_tokens):
        heard.append((response, history[-1].text, len(history), response_tokens))
        return 1.0

    start = "Working:\n<think>"
    for prompt, options in [
        ("Hi", {"prefill": start}),
        ({"prompt": "Hi", "prefill": start}, {"prefill": "The row's own wins."}),
        ([user("Hi"), assistant(start)], {}),
    ]:
        env = wb.ChatEnv([prompt], 1, 1, **options).append_transform(wb.Reward(score))
        episode = wb.episodes(env.rollout(policy=(policy := Scripted(["x</think>5"]))))[0]
        tokens, decode = episode["tokens", "full"], policy.format.tokenizer.decode
        seen = f"<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n{start}"
        assert decode(policy.seen[0][0]) == seen
        assert decode(tokens[episode["masks", "full"]]) == "x</think>5<|im_end|>"
    assert heard == [(f"{start}x</think>5", f"{start}x</think>5", 2, 11)] * 3


def assert_as_if_sampled(name, messages, tools, cut):
    """Moving the start of the first reply into a prefill changes nothing but the mask."""
    format, schemas = stock_format(name), [tool_schema(tool) for tool in tools] or None
    turns = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
    script = [written_by_model(name, messages, turn, schemas) for turn in turns]
    start, rest = script[0][: script[0].index(cut)], script[0][script[0].index(cut) :]
    options = {"user": says(*[m["content"] for m in messages[1:] if m["role"] == "user"])}
    plain = wb.episodes(run(Scripted(script, format), tools=tools, **options))[0]
    policy = Scripted([rest, *script[1:]], format)
    ours = wb.episodes(run(policy, tools=tools, prefill=start, **options))[0]
    tokens = ours["tokens", "full"]
    assert ours["history"].full == plain["history"].full and ours["turns"] == len(turns)
    assert torch.equal(tokens, plain["tokens", "full"])
    assert format.tokenizer.decode(tokens) == ours["text", "full"]
    assert format.tokenizer.decode(tokens[ours["masks", "full"]]) == "".join(policy.script)


@pytest.mark.parametrize("name", STOCK[::4])
def test_later_turns_are_as_if_the_model_had_written_the_prefill(name):
    messages = [user("Hi"), assistant("One, Two"), user("More"), assistant("Three")]
    assert_as_if_sampled(name, messages, (), "Two")


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_coder", "glm4moe", "llama3_1", "gemma4"])
def test_a_prefill_can_start_a_tool_call(name):
    assert_as_if_sampled(name, [user("Hi"), *call("Cat"), assistant("Done")], [lookup], "Cat")


@pytest.mark.parametrize("name", ["qwen3", "qwen3_thinking_2507", "deepseek_r1_distill", "gptoss"])
def test_reasoning_is_opened_once_in_the_templates_own_markup(name):
    format = stock_format(name)
    opener, closer = format.layout.think
    rollout = run(Scripted([f" see{closer}5"], format), prefill="<think>Let me")
    assert rollout["text", "prompt"][0][0].count(opener.strip()) == 1
    reply = wb.episodes(rollout)[0]["history"].full[-1]
    assert (reply.reasoning, reply.content) == ("Let me see", "5")


def test_a_template_with_channels_gets_the_heading_of_its_content():
    rollout = run(Scripted([" 5"], stock_format("gptoss")), prefill="It is")
    assert rollout["text", "prompt"][0][0].endswith("assistant<|channel|>final<|message|>It is")
    assert wb.episodes(rollout)[0]["response"] == "It is 5"


def test_plain_text_takes_a_prefill_in_which_a_stop_token_stays_text():
    policy = Scripted(["5"], wb.ChatFormat(byte_tokenizer(None)))
    episode = wb.episodes(run(policy, [{"text": "Q:"}], prefill="<|im_end|> A:"))[0]
    assert episode["response"] == "<|im_end|> A:5"
    assert policy.format.tokenizer.eos_token_id not in policy.seen[0][0]


def test_bad_prefills_are_refused_before_sampling():
    with pytest.raises(TypeError, match="prefill must be a string"):
        wb.ChatEnv(["a"], prefill=1)
    with pytest.raises(ValueError, match="'prefill' must be a string"):
        wb.ChatEnv([{"prompt": "a", "prefill": 1}])
    with pytest.raises(ValueError, match="cannot come with"):
        wb.ChatEnv([{"messages": [user("a"), assistant("b")], "prefill": "c"}])
    env = wb.ChatEnv(["a", {"prompt": "b", "prefill": "c" * 400}], max_total_tokens=400)
    with pytest.raises(ValueError, match=r"prompts\[1\].*no room"):
        env.bind(Scripted(["a"]))
