import pytest
import torch
from tensordict import TensorDict

import workbench as wb
from tests.chat.helpers import Scripted, byte_tokenizer, made_up_log_probs, run, says
from workbench.chat.ragged import column

ASKED = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
IDS = byte_tokenizer().encode(ASKED)
REPLY = byte_tokenizer().encode("Yo<|im_end|>")


def batch(mode, **parts):
    return TensorDict({mode: {part: column([cell]) for part, cell in parts.items()}}, [1])


@pytest.mark.parametrize(
    ("mode", "prompt"),
    [("history", wb.History("Hi")), ("text", ASKED), ("tokens", torch.tensor(IDS))],
)
@pytest.mark.parametrize("named", [False, True])
def test_each_input_mode_gives_the_same_record(mode, prompt, named):
    td = Scripted(["Yo"], input_mode=mode if named else None)(batch(mode, prompt=prompt))
    row = td[0]
    assert row["tokens", "full"].tolist() == IDS + REPLY
    assert (row["text", "prompt"], row["text", "response"]) == (ASKED, "Yo<|im_end|>")
    assert (row["masks", "prompt"].sum(), row["masks", "full"].sum()) == (0, 3)
    assert torch.equal(row["log_probs", "full"][-3:], made_up_log_probs(row["tokens", "full"])[-3:])
    assert (row["stop_reason"], wb.replies(td)) == ("stop", ["Yo"])
    if mode == "history":
        assert isinstance(td["history"], wb.ChatHistory)
        assert td["history"].full == [wb.History("Hi") + wb.Message("assistant", "Yo")]


def test_a_stop_id_inside_a_prompt_is_kept_and_only_masked_padding_is_dropped():
    policy = Scripted([[5, 6, 0]])
    tokens, real = torch.tensor([[0, 0, 7, 0, 8]]), torch.tensor([[0, 0, 1, 1, 1]])
    td = policy(TensorDict({"tokens": {"prompt": tokens}, "attention_mask": real}, [1]))
    assert td["tokens", "full"][0].tolist() == [7, 0, 8, 5, 6, 0]
    assert td["masks", "full"][0].int().tolist() == [0, 0, 0, 1, 1, 1]


def test_plain_lists_and_any_batch_shape_work():
    td = Scripted(["Yo"])(
        TensorDict({"text": {"prompt": [["a", "b", "c"], ["d", "e", "f"]]}}, [2, 3])
    )
    assert td["text", "full"][1][2] == "fYo<|im_end|>"
    assert (
        Scripted(["Yo"])(TensorDict({"text": {"prompt": "a"}}))["text", "full"] == "aYo<|im_end|>"
    )


SAID = wb.Message("assistant", "Yo")


@pytest.mark.parametrize(
    ("mode", "parts"),
    [
        ("history", {"full": wb.History("Hi") + SAID}),
        ("history", {"prompt": wb.History("Hi"), "response": wb.History(SAID)}),
        ("text", {"prompt": ASKED, "response": "Yo<|im_end|>"}),
        ("text", {"prompt": ASKED, "full": ASKED + "Yo<|im_end|>"}),
        ("tokens", {"prompt": torch.tensor(IDS), "response": torch.tensor(REPLY)}),
        ("tokens", {"prompt": torch.tensor(IDS), "full": torch.tensor(IDS + REPLY)}),
    ],
)
def test_scoring_covers_the_response_and_samples_nothing(mode, parts):
    policy = Scripted([], generate=False)
    scores = policy(batch(mode, **parts))["log_probs", "full"][0]
    assert (
        scores.tolist()
        == [0] * len(IDS) + made_up_log_probs(torch.tensor(IDS + REPLY))[-3:].tolist()
    )
    assert not policy.seen


@pytest.mark.parametrize("reply", [[8, 9], [8, 9, 0, 0], [8, 9, 0, 0, 0]])
def test_one_attention_mask_covers_a_padded_prompt_and_then_its_response(reply):
    tokens = {"prompt": torch.tensor([[0, 0, 0, 7]]), "response": torch.tensor([reply])}
    real = torch.cat([*tokens.values()], 1) != 0
    policy = Scripted([], generate=False)
    td = policy(TensorDict(tokens=tokens, attention_mask=real, batch_size=[1]))
    assert td["tokens", "full"][0].tolist() == [7, 8, 9]
    expected = made_up_log_probs(torch.tensor([7, 8, 9]))[1:]
    assert torch.equal(td["log_probs", "response"][0], expected)
    with pytest.raises(ValueError, match=r"does not cover \('tokens', 'response'\)"):
        policy(TensorDict(tokens=tokens, attention_mask=real[:, :4], batch_size=[1]))


@pytest.mark.parametrize(
    ("mode", "cells"),
    [("text", ("Q", "A", "B")), ("history", (wb.History("Q"), SAID, wb.Message("assistant", "B")))],
)
def test_an_edited_reply_is_not_scored_by_the_ids_of_the_old_one(mode, cells):
    policy = Scripted([], generate=False)
    td = policy(policy(batch(mode, prompt=cells[0], response=cells[1])))
    with pytest.raises(wb.ContractError, match="new TensorDict"):
        policy(td.set((mode, "response"), column(cells[2:])))


def test_scoring_bare_text_covers_all_but_the_first_token():
    td = Scripted([])(batch("text", full="xyz"), generate=False)
    assert (td["log_probs", "full"][0] != 0).tolist() == [False, True, True]


def test_scoring_a_rollout_gives_its_own_log_probs_back():
    policy = Scripted(["a", "bc"])
    rollout = run(policy, ["Hi", "Hello"], user=says("More"))
    scored = policy(rollout.exclude("log_probs"), generate=False)
    for part in ("full", "response"):
        assert torch.equal(
            wb.pad(scored["log_probs", part]).values, wb.pad(rollout["log_probs", part]).values
        )


def test_sampling_stops_at_the_end_of_the_context():
    policy = Scripted(["123456"], context_length=5)
    td = policy(TensorDict({"text": {"prompt": ["x", "xyz"]}}, [2]))
    assert td["text", "full"] == ["x1234", "xyz12"] and td["stop_reason"] == ["length"] * 2
    with pytest.raises(ValueError, match=r"Row 1 has 5 tokens.*context holds 5"):
        policy(TensorDict({"text": {"prompt": ["x", "vwxyz"]}}, [2]))


@pytest.mark.parametrize(
    ("td", "options", "complaint"),
    [
        (batch("text", prompt=""), {}, "no tokens"),
        (batch("text", prompt=7), {}, "must hold strings"),
        (batch("text", prompt="a"), {"input_mode": "history"}, r"reads \('history', 'prompt'\)"),
        (batch("tokens", prompt=torch.ones(2)), {}, "whole numbers"),
        (batch("history", prompt=wb.History("Hi") + SAID), {}, "ends with an assistant"),
        (batch("text", prompt="a", full="b"), {"generate": False}, "does not start with"),
        (["Hi"], {}, "takes a TensorDict"),
        (None, {"temperature": -1}, "temperature"),
        (None, {"max_new_tokens": 0}, "max_new_tokens"),
        (None, {"input_mode": "chat"}, "input_mode"),
    ],
)
def test_bad_input_is_named(td, options, complaint):
    with pytest.raises((ValueError, TypeError, KeyError), match=complaint):
        Scripted(["a"], **options)(td)
