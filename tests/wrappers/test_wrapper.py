import math
import threading

import pytest
import torch
from scipy.stats import chisquare

import workbench as wb
from tests.tiny import STOP, WORDS, plain_log_probs, tiny_model, tiny_policy, tiny_tokenizer
from tests.wrappers.test_families import assert_plain, branching_prompts
from workbench.chat.interfaces import Sampling
from workbench.wrappers import kernels, loading, threads
from workbench.wrappers.replies import Replies


def ids(*tokens):
    return torch.tensor(tokens)


def replies_of(policy, prompts, limit=12):
    return [sample.tokens.tolist() for sample in policy.sample(prompts, [limit] * len(prompts))]


def test_temperature_is_in_the_recorded_log_prob_and_entropy():
    replies = Replies([1] * 50, frozenset(), Sampling(0.5, torch.Generator().manual_seed(0)))
    replies.draw(range(50), torch.tensor([[2.0, 0.0]]), torch.zeros(50, dtype=torch.long))
    first = next(sample for sample in replies.samples() if sample.tokens == 0)
    assert first.log_probs.item() == pytest.approx(-0.0181, abs=1e-4)
    p = 1 / (1 + math.exp(-4))
    assert first.entropy.item() == pytest.approx(-p * math.log(p) - (1 - p) * math.log(1 - p))


def test_tokens_are_drawn_as_often_as_they_are_likely():
    chances = {0: 0.1, 255: 0.05, 256: 0.3, 257: 0.15, 699: 0.4}  # At the edges of blocks.
    logits = torch.full((1, 700), -torch.inf)
    logits[0, list(chances)] = torch.tensor(list(chances.values())).log()
    count = 20_000
    replies = Replies([1] * count, frozenset(), Sampling(1.0, torch.Generator().manual_seed(0)))
    replies.draw(range(count), logits, torch.zeros(count, dtype=torch.long))
    seen = torch.tensor(replies.tokens).flatten().bincount()[list(chances)]
    assert seen.sum() == count
    assert chisquare(seen, [p * count for p in chances.values()]).pvalue > 0.01


def test_every_way_of_sampling_gives_the_same_replies(monkeypatch):
    prompts = branching_prompts() * 30  # More rows than run at once, so places are refilled.
    wanted = replies_of(tiny_policy(path="padded"), prompts)
    assert {len(reply) for reply in wanted} > {12}
    assert all(STOP not in reply[:-1] for reply in wanted)
    assert replies_of(tiny_policy(), prompts) == wanted
    assert replies_of(tiny_policy(cache_tokens=300, token_budget=16), prompts) == wanted
    monkeypatch.setattr(kernels, "can_decode", lambda model: False)
    assert replies_of(tiny_policy(), prompts) == wanted


def test_greedy_is_what_transformers_generates():
    policy, prompt = tiny_policy(temperature=0), ids(5, 6, 7)
    wanted = policy.model.generate(prompt[None], do_sample=False, max_new_tokens=12)[0, 3:]
    assert replies_of(policy, [prompt]) == [wanted.tolist()]


def test_each_distinct_prefix_is_computed_once():
    policy, prompts = tiny_policy(temperature=0.1), branching_prompts() * 4
    replies = replies_of(policy, prompts)
    rows = [prompt.tolist() + reply for prompt, reply in zip(prompts, replies, strict=True)]
    prefixes = {tuple(row[:end]) for row in rows for end in range(1, len(row))}
    assert policy.tokens_computed == len(prefixes)
    policy.log_probs([ids(*row) for row in rows], [torch.arange(len(row)) > 0 for row in rows])
    assert policy.tokens_computed == 2 * len(prefixes)


def test_micro_batches_keep_to_the_budget_beside_their_common_prefix():
    policy = tiny_policy(token_budget=10)
    rows = [ids(*[9] * 50, tail, 3, 3, 3, 3) for tail in (7, 4, 6, 5)] + [ids(2, 2)]
    assert policy.micro_batches(rows) == [[4], [1, 3], [2, 0]]


@pytest.mark.parametrize("change", ["data", "fused optimiser"])
def test_a_cache_lasts_for_a_session_but_never_outlives_its_weights(change):
    policy, prompt = tiny_policy(), torch.arange(2, 42)
    with policy.session():
        policy.sample([prompt[:30]], [1])
        policy.sample([prompt], [1])
        assert policy.tokens_computed == 40
        weight = policy.model.model.layers[0].self_attn.k_proj.weight
        if change == "data":
            weight.data.mul_(2)
        else:
            weight.grad = torch.randn_like(weight)
            torch.optim.AdamW([weight], 0.1, fused=True).step()
        (sample,) = policy.sample([prompt], [3])
    wanted = plain_log_probs(policy.model, torch.cat([prompt, sample.tokens]))[40:]
    torch.testing.assert_close(sample.log_probs, wanted, atol=2e-5, rtol=0)
    before = policy.tokens_computed
    policy.sample([prompt], [1])
    assert policy.tokens_computed == before + 40


@pytest.mark.parametrize("path", ["tree", "padded"])
def test_padding_changes_no_score_in_a_model_with_learned_positions(path):
    policy, row = tiny_policy("gpt2", path=path, temperature=0), ids(5, STOP, 7)
    alone, (_, behind_pads) = (
        policy.sample([row], [4])[0],
        policy.sample([ids(*[9] * 8), row], [4, 4]),
    )
    torch.testing.assert_close(alone.log_probs, behind_pads.log_probs, atol=1e-5, rtol=0)


@pytest.mark.parametrize("family", ["gpt2", "gpt_neo", "mpt"])
def test_long_and_short_rows_both_reach_the_end_of_the_context(family):
    model = tiny_model(family, max_position_embeddings=24, max_seq_len=24, eos_token_id=None)
    policy = wb.TransformersWrapper(model, tiny_tokenizer(), seed=0, path="padded")
    assert_plain(policy, [torch.arange(2, 24), ids(3, 4), ids(5)], [2, 22, 23])


@pytest.mark.parametrize("path", ["tree", "padded"])
def test_of_a_checkpoints_generation_settings_only_the_stop_ids_count(path, tmp_path):
    model = tiny_model()
    settings = dict(
        top_k=2, temperature=0.1, repetition_penalty=5.0, eos_token_id=list(range(1, 60))
    )
    vars(model.generation_config).update(settings)
    policy = wb.TransformersWrapper(model, tiny_tokenizer(), path=path, seed=0)
    assert_plain(policy, branching_prompts(), [6] * 5)
    assert all(reply[-1] < 60 for reply in replies_of(policy, [ids(70)] * 5, 200))
    policy.save(tmp_path)  # transformers refuses to save top_k without do_sample.
    assert wb.TransformersWrapper.from_pretrained(tmp_path).format.stop_ids >= set(range(1, 60))


@pytest.mark.parametrize("family", ["llama", "granite", "bloom"])
def test_entropy_and_its_gradient(family):
    policy, row = tiny_policy(family, temperature=0.8), torch.arange(2, 150)
    _, (entropy,) = policy.log_probs_and_entropy([row], [torch.arange(148) > 0])
    logits = policy.model(row[None], use_cache=False).logits[0, :-1] / 0.8
    wanted = torch.distributions.Categorical(logits=logits).entropy()
    torch.testing.assert_close(entropy[1:], wanted)
    grads = [torch.autograd.grad(h.sum(), policy.parameters()[0]) for h in (entropy, wanted)]
    torch.testing.assert_close(*grads, atol=1e-4, rtol=1e-4)


def test_heads_agree_across_their_chunks(monkeypatch):
    from workbench.wrappers import head

    monkeypatch.setattr(head, "_CHUNK", 1)
    monkeypatch.setattr(head._FusedHead, "WORDS", 100)
    for family in ("llama", "granite"):
        assert_plain(tiny_policy(family), branching_prompts() * 3, [20] * 15)


def test_a_reference_stays_put_and_runs_beside_the_policy():
    policy, rows, masks = tiny_policy(), [torch.arange(2, 90)], [torch.arange(88) > 0]
    reference, wanted = policy.reference(), policy.log_probs(rows, masks)[0].detach()
    for weight in policy.parameters():
        weight.data.mul_(1.5)
    got = []
    thread = threading.Thread(target=lambda: got.extend(reference.log_probs(rows * 9, masks * 9)))
    thread.start()
    assert_plain(policy, branching_prompts(), [9] * 5, tolerance=1e-4)
    thread.join()
    assert torch.equal(got[0], wanted) and not got[0].requires_grad


def test_the_users_model_is_left_as_it_was():
    model, row = tiny_model(), torch.arange(2, 20)
    before = plain_log_probs(model, row)
    replies_of(wb.TransformersWrapper(model, tiny_tokenizer()), [row])
    assert model.config._attn_implementation == "sdpa"
    assert torch.equal(plain_log_probs(model, row), before)


def test_a_leak_between_branches_is_found_however_small():
    model = tiny_model()
    model.model.norm.register_forward_hook(lambda _, __, out: out + 1e-9 * out.cumsum(1))
    assert "one branch to another" in wb.TransformersWrapper(model, tiny_tokenizer()).route.reason
    with pytest.raises(ValueError, match="cannot use the prefix tree"):
        wb.TransformersWrapper(model, tiny_tokenizer(), path="tree")


def test_a_model_whose_cache_is_wrong_samples_without_it():
    model = tiny_model()
    model.model.norm.register_forward_hook(lambda _, __, out: out + 0.1 * out.cumsum(1))
    policy = wb.TransformersWrapper(model, tiny_tokenizer(), seed=0)
    assert not policy.route.cached
    assert_plain(policy, branching_prompts(), [4] * 5, tolerance=1e-4)


@pytest.mark.parametrize(
    "fault", [lambda out: out + out.flip(1), lambda out: out + torch.rand_like(out)]
)
def test_a_model_that_looks_ahead_or_stays_random_is_refused(fault):
    model = tiny_model()
    model.model.norm.register_forward_hook(lambda _, __, out: fault(out))
    with pytest.raises(ValueError, match="cannot be trained"):
        wb.TransformersWrapper(model, tiny_tokenizer())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tiny_policy(top_k=2), "top_k would make the sampled distribution differ"),
        (lambda: tiny_policy().sample([ids(WORDS)], [1]), "outside the model's 0 to 257"),
        (lambda: tiny_policy().sample([ids()], [1]), "one or more token ids"),
        (lambda: tiny_policy().log_probs([ids(3, 4)], [ids(1, 1)]), "first token"),
        (lambda: tiny_policy().log_probs([ids(3, 4)], [ids(0)]), "one entry for each"),
        (lambda: wb.TransformersWrapper.from_pretrained("x", device="tpu"), "device 'tpu'"),
        (lambda: wb.TransformersWrapper.from_pretrained("x", dtype="int8"), "dtype 'int8'"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_weights_that_are_not_finite_are_named():
    policy = tiny_policy()
    policy.parameters()[1].data.fill_(torch.nan)
    with pytest.raises(FloatingPointError, match="lower the learning rate"):
        policy.sample([ids(3, 4)], [2])


def test_a_16_bit_checkpoint_loads_in_float32_and_one_with_holes_is_refused(tmp_path):
    model = tiny_model("qwen2").bfloat16()
    loading.save(model, tiny_tokenizer(), tmp_path)
    assert wb.TransformersWrapper.from_pretrained(tmp_path).model.dtype == torch.float32
    assert wb.TransformersWrapper.from_pretrained(tmp_path, dtype="bfloat16").path == "tree"
    model.model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"no weights for lm_head\.weight"):
        wb.TransformersWrapper.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("device", "autocast"), [("cuda", torch.bfloat16), ("mps", None), ("cpu", None)]
)
def test_the_best_device_and_precision_are_picked(monkeypatch, device, autocast):
    found = None if device == "cpu" else torch.device(device)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: found)
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: True)
    assert loading.pick_device().type == device
    assert loading.pick_autocast(loading.pick_device()) == autocast


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "150000 100000\n"}, 1.5),
        ({"cpu.max": "max 100000\n"}, None),
        ({"cpu/cpu.cfs_quota_us": "200000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 2),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, None),
        ({}, None),
    ],
)
def test_a_containers_cpu_quota_is_read(tmp_path, files, cores):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert threads.cpu_quota(tmp_path) == cores


def test_check_passes_a_sound_model_and_fails_a_tokenizer_that_outruns_it():
    assert {f.name: f.status for f in wb.check(tiny_policy("bloom"))}["prefix tree"] == "note"
    assert wb.check(tiny_policy()).ok
    report = wb.check(wb.TransformersWrapper(tiny_model(vocab_size=200), tiny_tokenizer()))
    assert not report.ok and "258 tokens, but 200 embeddings" in repr(report)


@pytest.mark.parametrize("temperature", [1e-3, 1e-2])
def test_a_cold_policy_scores_its_sure_tokens_as_sure(temperature):
    policy, prompts = tiny_policy(temperature=temperature), branching_prompts()
    policy.model.model.norm.weight.data *= 12
    samples = policy.sample(prompts, [12] * 5)
    rows = [torch.cat([p, s.tokens]) for p, s in zip(prompts, samples, strict=True)]
    masks = [torch.arange(len(r)) >= len(p) for r, p in zip(rows, prompts, strict=True)]
    scored = torch.cat(policy.log_probs(rows, masks))[torch.cat(masks)]
    assert scored.max() <= 0
    assert (scored - torch.cat([s.log_probs for s in samples])).abs().max() < 1e-3


def test_hooks_and_patched_layers_count_on_both_sides():
    policy = tiny_policy("gpt2")
    for block in policy.model.transformer.h:
        block.forward = block.forward  # Bound to this module, as accelerate leaves it.
    policy.model.lm_head.register_forward_hook(lambda _, __, logits: 2 * logits)
    policy.model.train()
    assert_plain(policy, branching_prompts(), [4] * 5)


def test_a_reward_model_is_not_loaded_as_a_policy(tmp_path):
    tiny_policy().save(tmp_path / "base")
    wb.RewardModel.from_pretrained(tmp_path / "base").save(tmp_path / "reward")
    with pytest.raises(ValueError, match="It is a classifier"):
        wb.TransformersWrapper.from_pretrained(tmp_path / "reward")
