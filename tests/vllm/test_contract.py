"""One contract, on transformers, on an engine in this process and on a server."""

import pytest
import torch
from tensordict import TensorDict

import workbench as wb
from tests.tiny import STOP, WORDS, plain_log_probs
from tests.vllm.setups import CONTEXT, LONG, reset, sampling_gap, small_model, small_policy
from workbench.chat.ragged import column, values

MODEL = small_model().requires_grad_(False)


@pytest.fixture(scope="module", params=["transformers", "engine", "served"])
def backend(request):
    own = request.param == "transformers"
    return small_policy(seed=1) if own else request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def source():
    return small_policy()


@pytest.fixture
def policy(backend, source):
    return reset(backend, source)


def inputs(mode, part, *cells):
    return TensorDict({(mode, part): column(cells, torch.Size([len(cells)]))}, [len(cells)])


def close(actual, wanted):
    torch.testing.assert_close(actual.detach(), wanted, atol=1e-3, rtol=0)


@pytest.mark.parametrize("temperature", [0.0, 0.5, 1.0, 1.7])
def test_log_probs_are_of_the_sampled_distribution_before_and_after_a_sync(policy, temperature):
    policy.temperature = temperature
    assert sampling_gap(policy, MODEL) < 1e-3
    other = small_policy(seed=2)
    policy.sync(other)
    assert sampling_gap(policy, other.model) < 1e-3
    assert sampling_gap(policy, MODEL) > 0.1


@pytest.mark.parametrize("temperature", [0.6, 1.0])
def test_scores_match_a_plain_forward_pass(policy, temperature):
    full = torch.arange(CONTEXT) % 200 + 2
    rows = [LONG, LONG[:2], LONG[:9], full]
    masks = [torch.arange(150) % 20 == 1, torch.tensor([False, True]), torch.zeros(9).bool()]
    masks.append(torch.arange(CONTEXT) >= CONTEXT - 2)
    scores = policy.log_probs(rows, masks, temperature=temperature)
    for row, mask, score in zip(rows, masks, scores, strict=True):
        close(score, plain_log_probs(MODEL, row, temperature) * mask)


def test_history_text_and_tokens_give_the_same_greedy_reply(policy):
    policy.temperature = 0.0
    text = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    prompt = torch.tensor(policy.tokenizer.encode(text))
    history = wb.History([{"role": "user", "content": "Hi"}])
    wanted = MODEL.generate(prompt[None], do_sample=False, max_new_tokens=6)[0]
    for mode, cell in [("history", history), ("text", text), ("tokens", prompt)]:
        td = policy(inputs(mode, "prompt", cell))
        assert values(td, ("tokens", "full"))[0].tolist() == wanted.tolist()
        mask = values(td, ("masks", "full"))[0]
        assert mask.tolist() == [at >= len(prompt) for at in range(len(wanted))]
        assert ("history" in td.keys()) == (mode == "history")  # noqa: SIM118


def test_a_rollout_has_the_version_and_scores_as_it_was_sampled(policy):
    newer = small_policy()
    newer.version = 7
    policy.sync(newer)
    policy.temperature = 0.8
    env = wb.ChatEnv(["One?", "And two?"], group_size=2, prompts_per_batch=2)
    batch = wb.episodes(env.rollout(policy=policy))
    assert batch["policy_version"].tolist() == [7] * 4
    sampled = values(batch, ("log_probs", "full"))
    scored = policy(batch.select(("tokens", "full"), ("masks", "full")), generate=False)
    for old, new in zip(sampled, values(scored, ("log_probs", "full")), strict=True):
        assert old.sum() < 0
        close(new, old)


def test_a_reply_ends_with_its_stop_id_or_at_its_own_limit(policy, monkeypatch):
    stops = frozenset({STOP, *range(100, 130)})
    monkeypatch.setattr(policy.format, "stop_ids", stops)
    limits = [0, 1, 20, *[5] * 21]
    samples = policy.sample([LONG[:4]] * 24, limits)
    for sample, limit in zip(samples, limits, strict=True):
        ids = sample.tokens.tolist()
        assert len(sample.log_probs) == len(ids) <= limit and not stops.intersection(ids[:-1])
        assert ids[-1] in stops if sample.stop_reason == "stop" else len(ids) == limit
    assert {sample.stop_reason for sample in samples[1:]} == {"stop", "length"}


def test_a_reply_stops_at_the_end_of_the_context(policy):
    td = policy(inputs("tokens", "prompt", torch.full([CONTEXT - 2], 9)))
    assert len(values(td, ("tokens", "full"))[0]) == CONTEXT


def test_the_generator_decides_the_samples(policy):
    def draw():
        return [tuple(s.tokens.tolist()) for s in policy.sample([LONG[:4]] * 4, [6] * 4)]

    state = policy.generator.get_state()
    first, second = draw(), draw()
    assert len({*first, *second}) == 8
    policy.generator.set_state(state)
    assert draw() == first


def test_tokens_are_drawn_as_often_as_their_log_probs_say(policy):
    policy.temperature, count = 0.5, 150
    drawn = torch.cat([s.tokens for s in policy.sample([LONG[:3]] * count, [1] * count)])
    chances = (MODEL(LONG[None, :3]).logits[0, -1] / 0.5).softmax(-1)
    mean = (chances * chances.log()).sum()
    error = ((chances * (chances.log() - mean) ** 2).sum() / count).sqrt()
    assert abs(chances[drawn].log().mean() - mean) < 4 * error


@pytest.mark.parametrize(
    "row, message",
    [([], "one or more"), ([3, WORDS], "outside the model's"), ([3] * CONTEXT, "needs 513")],
)
def test_a_bad_row_is_named_and_the_next_call_works(policy, row, message):
    with pytest.raises(ValueError, match=f"Row 1 .*{message}"):
        policy.sample([LONG, torch.tensor(row, dtype=torch.int64)], [1, 1])
    assert policy.sample([], []) == []
    assert sampling_gap(policy, MODEL) < 1e-3
