import pytest
import torch

import workbench as wb
from tests.chat.helpers import Scripted, run, says, stock_format
from tests.tiny import plain_log_probs, tiny_policy
from workbench.envs.chat.tools import tool_schema

SHORT = wb.History("Hi") + wb.Message("assistant", "a")
LONG = SHORT + "More" + wb.Message("assistant", "bcdef")


def trained(policy, batch, **options):
    tokens, masks = wb.SFTLoss(policy, **options).encode(batch)
    return [
        policy.format.tokenizer.decode(row[mask]) for row, mask in zip(tokens, masks, strict=True)
    ]


@pytest.mark.parametrize("token_budget", [1, 2048])
def test_loss_and_gradient_are_the_token_mean_of_plain_passes(token_budget):
    policy = tiny_policy(temperature=0.5, token_budget=token_budget)
    total = 0
    for history in (SHORT, LONG[:2], LONG):  # One pass for each assistant turn.
        prompt = policy.tokenizer.apply_chat_template(
            history[:-1].to_messages(), add_generation_prompt=True
        )["input_ids"]
        reply = policy.tokenizer.encode(history[-1].content + "<|im_end|>")
        total -= plain_log_probs(policy.model, torch.tensor(prompt + reply))[len(prompt) :].sum()
    expected = total / (2 + 2 + 6)
    gradients = torch.autograd.grad(expected, policy.parameters())
    loss = wb.SFTLoss(policy)
    torch.testing.assert_close(loss([SHORT, LONG]), expected)
    assert loss.backward([SHORT, LONG])["loss"] == pytest.approx(expected.item(), abs=1e-5)
    torch.testing.assert_close(
        [weight.grad for weight in policy.parameters()], list(gradients), atol=1e-5, rtol=1e-4
    )


def test_rows_messages_and_rollouts_are_batches():
    policy = Scripted(["a"])
    batch = [
        SHORT.to_messages(),
        {"messages": SHORT.to_messages()},
        *wb.load_prompts([{"prompt": "Hi", "answer": "a"}]),
    ]
    assert trained(policy, batch) + trained(policy, run(policy)) == ["a<|im_end|>"] * 4
    for two_turns in ([LONG], run(Scripted(["a", "bcdef"]), user=says("More"))):
        assert trained(policy, two_turns, turns="last") == ["bcdef<|im_end|>"]


@pytest.mark.parametrize(
    ("row", "reply"),
    [
        ({"answers": ["four", "4"]}, "four"),
        ({"answer": "4", "prefill": "$"}, "$4"),
        ({"answer": "4", "prefill": "The answer is"}, "The answer is 4"),
        ({"answers": ["four", "4"], "prefill": "Answer: "}, "Answer: four"),
        ({"answer": "Answer: 4", "prefill": "Answer:"}, "Answer: 4"),
    ],
)
def test_a_rows_reply_is_its_prefill_and_its_first_answer(row, reply):
    data = [{"prompt": "Sum?"} | row]
    for rows in (wb.load_prompts(data), wb.load_conversations(data)):
        assert trained(Scripted([]), rows) == [f"{reply}<|im_end|>"]


def test_turns_part_where_the_template_rewrites_the_past():
    thinking = (
        wb.History("Hi")
        + wb.Message("assistant", "a", "hm")
        + "More"
        + wb.Message("assistant", "b", "so")
    )
    assert trained(Scripted([], stock_format("qwen3")), [thinking]) == [
        "<think>\nhm\n</think>\n\na<|im_end|>",
        "<think>\nso\n</think>\n\nb<|im_end|>",
    ]


@pytest.mark.parametrize(
    "reply", [wb.Message("assistant", "7", "hm"), wb.Message("assistant", "<think>hm</think>7")]
)
def test_reasoning_is_learned_even_where_the_template_strips_it(reply):
    policy = Scripted([], stock_format("deepseek_r1_distill"))
    assert trained(policy, [wb.History("Hi") + reply]) == ["hm</think>7<｜end▁of▁sentence｜>"]


@pytest.mark.parametrize(
    ("name", "inline"),
    [("qwen2_5", False), ("glm4moe", False), ("gemma4", False), ("smollm2", True)],
)
def test_a_model_that_repeats_a_demonstration_gets_the_same_tokens_in_a_rollout(name, inline):
    stock = stock_format(name)
    format = wb.ChatFormat(stock.tokenizer, stop_ids=stock.stop_ids, inline_tools=inline)
    call = wb.Message("assistant", tool_calls=(wb.ToolCall("calculator", {"expression": "6*7"}),))
    shown = (
        wb.History("Hi", [tool_schema(wb.calculator)])
        + call
        + wb.Message("tool", "42")
        + wb.Message("assistant", "42")
    )
    [tokens], [mask] = wb.SFTLoss(Scripted([], format)).encode([shown])
    ids = tokens[mask].tolist()
    cut = [token in format.stop_ids for token in ids].index(True) + 1
    episode = wb.episodes(run(Scripted([ids[:cut], ids[cut:]], format), tools=[wb.calculator]))[0]
    assert torch.equal(episode["tokens", "full"], tokens) and torch.equal(
        episode["masks", "full"], mask
    )


@pytest.mark.parametrize(
    ("batch", "complaint"),
    [
        ([], "no token to train"),
        (SHORT, "list of conversations"),
        (SHORT.to_messages(), "list of whole conversations"),
        ([SHORT, wb.History("Hi")], "Conversation 1: .*needs an assistant message"),
        ([{"messages": "Hi", "answer": []}], "needs an assistant message"),
        ([{"messages": "Hi", "answer": "4", "prefill": "<think>"}], "never closes it"),
        ([SHORT, LONG], "Conversation 1 has 53 tokens"),
    ],
)
def test_bad_input_is_named(batch, complaint):
    with pytest.raises((ValueError, TypeError), match=complaint):
        wb.SFTLoss(Scripted([], context_length=40))(batch)
