"""The contract over whole rollouts: for random conversations, broken policies and real models."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from tests.chat.helpers import Scripted, made_up_log_probs, run, says, stock_format
from tests.tiny import plain_log_probs, tiny_model, tiny_policy, tiny_tokenizer
from workbench.chat.ragged import column

VIEWS = ("history", "text", "tokens", "masks", "log_probs", "offsets")
PIECES = [
    "",
    " ",
    "\n",
    "\t ",
    "a",
    "b",
    "é",
    "日本",
    "🙂",
    "\x00",
    "\ud83d",
    "{{ x }}",
    "<think>",
    "</think>",
]
PIECES += [
    "<|im_end|>",
    "<|im_start|>user\n",
    "<|im_",
    "end|>",
    "</s>",
    "[INST]",
    "<|user|>",
    "<|end|>",
    "<turn|>",
]
PIECES += ["<tool_call>", "</tool_call>", "[TOOL_CALLS]", "<|tool_call>", " to=functions."]
TEXT = st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=5).map("".join)
# A reply is any ids at all, which need not be valid UTF-8, or text; it stops or is cut off.
REPLY = st.tuples(st.lists(st.integers(1, 258), min_size=1, max_size=6) | TEXT, st.booleans())


@pytest.mark.parametrize(
    "name", ["qwen3", "qwen3_5_think", "mistral_large_4", "glm4moe", "gptoss", "gemma4"]
)
@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(
    st.lists(TEXT, min_size=1, max_size=3),
    st.lists(TEXT, max_size=3),
    st.lists(REPLY, min_size=1, max_size=4),
    st.booleans(),
)
def test_random_conversations_keep_the_contract(name, prompts, lines, replies, tools):
    format = stock_format(name)
    tokenizer, script = format.tokenizer, []
    for reply, stops in replies:
        ids = format.codec.encode(reply).ids if isinstance(reply, str) else reply
        ids = [token for token in ids if token not in format.stop_ids]
        script.append(ids + [tokenizer.eos_token_id] * (stops or not ids))
    policy = Scripted(script, format)
    rollout = run(policy, prompts, user=says(*lines), tools=[wb.calculator] * tools, max_turns=4)
    controls = tokenizer.added_tokens_decoder
    for row, (steps, episode) in enumerate(zip(rollout, wb.episodes(rollout), strict=True)):
        sampled = []
        for turn, step in enumerate(steps):
            assert torch.equal(step["tokens", "prompt"], policy.seen[turn][row])
            for view in VIEWS[:-1]:
                prompt, response, full, after = (
                    list(cell)
                    for cell in (
                        *(step[view, p] for p in ("prompt", "response", "full")),
                        step["next", view, "prompt"],
                    )
                )
                assert full == prompt + response == after[: len(full)]
            sampled += script[turn % len(script)]
        tokens, mask, ends = (episode[view, "full"] for view in ("tokens", "masks", "offsets"))
        assert tokens[mask].tolist() == sampled
        assert torch.equal(episode["log_probs", "full"], made_up_log_probs(tokens) * mask)
        assert torch.equal(episode["entropy", "full"], -2 * episode["log_probs", "full"])
        assert tokenizer.decode(tokens) == episode["text", "full"]
        assert (
            len(ends) == len(tokens)
            and ends[-1] == len(episode["text", "full"])
            and (ends.diff() >= 0).all()
        )
        plain = format.prompt(wb.History("x", episode["history", "full"].tools)).ids
        assert [t for t in policy.seen[0][row].tolist() if t in controls] == [
            t for t in plain if t in controls
        ]


def replace(key, change):
    return lambda td: td.set(key, column(change(cell) for cell in td[key]))


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (
            lambda td: td.exclude(("tokens", "full"), inplace=True),
            r"left \('tokens', 'full'\) unset",
        ),
        (lambda td: setattr(td["history"], "full", None), r"left \('history', 'full'\) unset"),
        (replace(("text", "prompt"), str.upper), r"\('text', 'prompt'\) was changed"),
        (
            replace(("history", "prompt"), lambda h: h + "Psst"),
            r"\('history', 'prompt'\) was changed",
        ),
        (lambda td: td["tokens", "prompt"][0].add_(1), r"\('tokens', 'prompt'\) was changed"),
        (
            replace(("tokens", "full"), lambda t: t[1:]),
            r"\('tokens', 'full'\) is not prompt \+ response",
        ),
        (replace(("text", "response"), str.upper), r"\('text', 'full'\) is not prompt \+ response"),
        (replace(("masks", "full"), torch.ones_like), r"\('masks', 'full'\) is not"),
        (
            replace(("log_probs", "response"), lambda t: t[1:]),
            r"\('log_probs', 'response'\) must hold",
        ),
        (
            replace(("tokens", "response"), torch.Tensor.tolist),
            r"\('tokens', 'response'\) must hold",
        ),
    ],
)
@pytest.mark.parametrize("turn", [0, 1])
def test_a_policy_that_breaks_the_contract_is_stopped_at_that_step(spoil, complaint, turn):
    honest = Scripted(["yo"])

    def policy(td):
        honest(td)
        if td["turn"][0] == turn:
            spoil(td)
        return td

    env = wb.ChatEnv(["Hi"], 2, 1, user=says("More", "More"))
    env.bind(honest)
    with pytest.raises(wb.ContractError, match=complaint):
        env.rollout(policy=policy)
    assert len(honest.seen) == turn + 1


def test_a_history_edited_before_sampling_is_not_silently_ignored():
    policy, env = Scripted(["yo"], input_mode="history"), wb.ChatEnv(["Hi"], 1, 1)
    env.bind(policy)
    with pytest.raises(wb.ContractError, match=r"\('history', 'prompt'\) was changed"):
        policy(replace(("history", "prompt"), lambda h: h + "Psst")(env.reset()))


def test_each_token_is_encoded_once_however_many_turns_follow(monkeypatch):
    policy = Scripted([[70, 0]])
    env = wb.ChatEnv(["first"], 4, 1, user=says("second", "third"))
    env.bind(policy)
    texts, encode = [], policy.format.codec.encode
    monkeypatch.setattr(
        policy.format.codec,
        "encode",
        lambda text, *a, **k: texts.append(text) or encode(text, *a, **k),
    )
    env.rollout(policy=policy)
    assert [" ".join(texts).count(word) for word in ("first", "second", "third")] == [1, 4, 4]


def test_each_token_goes_through_the_model_once_and_scores_as_it_was_sampled():
    policy = tiny_policy(temperature=0.7)
    before = policy.tokens_computed
    episode = wb.episodes(run(policy, user=says("More", "And more")))[0]
    tokens, mask = episode["tokens", "full"], episode["masks", "full"]
    assert episode["turns"] == 3 and policy.tokens_computed - before == len(tokens) - 1
    expected = plain_log_probs(policy.model, tokens, 0.7) * mask
    scored = policy(episode.exclude("log_probs"), generate=False)
    for td in (episode, scored):
        torch.testing.assert_close(td["log_probs", "full"], expected, atol=1e-4, rtol=0)


@pytest.mark.real_model
def test_the_real_model_trains_on_what_it_sampled_through_a_tool_call():
    policy = wb.TransformersWrapper.from_pretrained(
        "HuggingFaceTB/SmolLM2-135M-Instruct", temperature=0.3, max_new_tokens=36, seed=0
    )
    policy.format.inline_tools = True
    shown = wb.History([])
    for expression in ("12*7", "31*5"):  # With worked examples, the untrained model calls the tool.
        call = wb.ToolCall("calculator", {"expression": expression})
        shown += [
            wb.Message("user", f"What is {expression}?"),
            wb.Message("assistant", tool_calls=(call,)),
        ]
        shown += [wb.Message(role, wb.calculator(expression)) for role in ("tool", "assistant")]
    env = wb.ChatEnv(
        [shown + "What is 48*3?"],
        2,
        1,
        tools=[wb.calculator],
        user=lambda _: "Thanks!",
        max_turns=3,
    )
    batch = wb.episodes(env.rollout(policy=policy))
    roles = [message.role for message in batch["history"].full[0][len(shown) :]]
    assert roles == ["user", "assistant", "tool", "assistant", "user", "assistant"]
    assert batch["history"].full[0][len(shown) + 2].content == "144"
    tokens, masks = batch["tokens", "full"], batch["masks", "full"]
    with torch.no_grad():
        trained = policy.log_probs(tokens, masks)
        plain = plain_log_probs(policy.model, tokens[0], 0.3) * masks[0]
    for sampled, scored in zip(
        [*batch["log_probs", "full"], plain], [*trained, trained[0]], strict=True
    ):
        torch.testing.assert_close(sampled, scored, atol=1e-3, rtol=0)


def test_a_base_model_with_no_template_goes_through_turns_of_plain_text():
    policy = wb.TransformersWrapper(
        tiny_model("gpt2"), tiny_tokenizer(None), input_mode="text", max_new_tokens=4, seed=0
    )
    batch = wb.episodes(run(policy, ["Q: 1", "Q: a longer one"], user=says("\nQ: 2")))
    assert [text[:4] for text in batch["text", "full"]] == ["Q: 1", "Q: a"]
    for row in batch:
        expected = plain_log_probs(policy.model, row["tokens", "full"]) * row["masks", "full"]
        torch.testing.assert_close(row["log_probs", "full"], expected, atol=1e-4, rtol=0)
