import gc
import json
import math
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from statistics import fmean

import pytest
import torch
from scipy.stats import binomtest

import workbench as wb
from tests.tiny import tiny_policy
from tests.training.setups import HELD_OUT, ROWS, correct, letters, make_env, make_trainer, weights


@pytest.mark.parametrize("preset", ["grpo", "dr_grpo", "dapo", "gspo", "cispo", "rloo"])
def test_each_preset_learns_a_toy_task(preset):
    env = make_env(group_size=8)
    run = make_trainer(objective=preset, env=env, warmup=0, minibatches=2).train(20, progress=False)
    rewards = [row["reward"] for row in run.metrics]
    assert fmean(rewards[-3:]) > fmean(rewards[:3]) + 0.3
    assert max(row["logprob_gap"] for row in run.metrics) < 1e-4


def test_a_step_is_the_public_pieces_in_a_row():
    trainer = make_trainer(warmup=0, kl=0.1)
    trainer.train(2, progress=False)

    policy, env = tiny_policy(max_new_tokens=4), make_env()
    reference, loss = policy.reference(), wb.GRPOLoss(policy, kl=0.1)
    optimizer = torch.optim.AdamW(policy.parameters(), 1e-2, weight_decay=0, fused=True)
    for _ in range(2):
        with policy.reusing_activations():
            batch = wb.episodes(env.rollout(policy=policy))
            batch["advantage"] = wb.group_advantages(batch["reward"].view(4, 4)).flatten()
            wb.score(batch, reference, "ref_log_probs")
            loss.backward(batch)
        torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    assert torch.equal(weights(policy), weights(trainer.policy))


def test_the_run_folder(tmp_path):
    trainer = make_trainer(correct, out=tmp_path, eval_prompts=HELD_OUT, kl=0.05, eval_every=2)
    run = trainer.train(3, progress=False)
    rows = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert [row["step"] for row in rows] == [1, 2, 3]
    assert ["accuracy" in row for row in rows] == [False, True, False]
    assert rows[0]["kl"] < 1e-9 < 1e-6 < rows[2]["kl"]
    assert all(0 < row["logprob_gap"] < 1e-4 for row in rows)
    assert all(row["seconds"] > row["seconds/sample"] + row["seconds/backward"] for row in rows)
    summary = json.loads((tmp_path / "summary.json").read_text())
    for when, policy in [("before", tiny_policy(max_new_tokens=4)), ("after", trainer.policy)]:
        policy.temperature = 0
        replies = wb.replies(wb.ChatEnv(HELD_OUT, 1, 5, shuffle=False).rollout(policy=policy))
        right = int(sum(map(correct, replies)))
        interval = binomtest(right, 5).proportion_ci(method="wilson")
        got = [summary[when][key] for key in ("accuracy", "low", "high")]
        assert got == pytest.approx([right / 5, *interval], abs=1e-6)
        assert [example["reply"] for example in summary[when]["examples"]] == replies

    loaded = wb.Run.load(tmp_path)
    assert (loaded.metrics, loaded.summary, loaded.config) == (run.metrics, run.summary, run.config)
    assert loaded.config["versions"]["torch"] == torch.__version__
    last = loaded.rollout(-1)
    assert last["reward"].tolist() == [correct(reply) for reply in last["response"]]
    assert rows[2]["reward"] == pytest.approx(last["reward"].mean().item())
    assert rows[2]["response_tokens"] == fmean(int(mask.sum()) for mask in last["masks", "full"])
    assert rows[2]["truncated"] == last["truncated"].float().mean()
    assert loaded.to_pandas()["reward"].to_dict() == {row["step"]: row["reward"] for row in rows}
    saved = wb.TransformersWrapper.from_pretrained(tmp_path / "model", device="cpu")
    assert torch.equal(weights(saved), weights(trainer.policy))


@pytest.mark.parametrize("reward", [lambda: 0.1, lambda: None])
@pytest.mark.parametrize("objective", ["grpo", "dapo"])
def test_with_no_spread_there_is_no_backward_pass_but_the_gap_is_measured(reward, objective):
    trainer = make_trainer(reward, objective, policy=tiny_policy(max_new_tokens=30))
    before = weights(trainer.policy)
    for weight in trainer.policy.parameters():
        weight.register_hook(lambda grad: pytest.fail("a backward pass ran"))
    row = trainer.step()
    assert torch.equal(weights(trainer.policy), before)
    assert row["no_spread"] == 1 and row["kl"] == 0 and 0 < row["logprob_gap"] < 1e-4


def test_the_gap_shows_a_sampler_with_other_weights():
    sampler = tiny_policy(max_new_tokens=4)
    trainer = make_trainer(sampler=sampler)
    assert max(trainer.step()["logprob_gap"] for _ in range(2)) < 1e-4
    assert torch.equal(weights(sampler), weights(trainer.policy))
    sampler.model.model.norm.weight.data *= 1.2
    assert trainer.step()["logprob_gap"] > 0.05
    assert [fault.name for fault in trainer.run.diagnose()] == ["logprob gap"]


@pytest.mark.parametrize("other", [{"template_args": {"thinking": False}}, {"inline_tools": True}])
def test_a_sampler_with_another_format_is_refused(other):
    with pytest.raises(ValueError, match="The sampler has another chat template"):
        make_trainer(sampler=tiny_policy(max_new_tokens=4, **other))


def test_passes_and_minibatches_draw_whole_recent_groups():
    trainer = make_trainer(passes=2, minibatches=2, max_age=1, importance_cap=2.0, warmup=0)
    seen, backward = [], trainer.loss.backward
    trainer.loss.backward = lambda batch: seen.append(batch["group"].tolist()) or backward(batch)
    trainer.train(2, progress=False)
    seen.clear()
    row = trainer.step()
    assert len(seen) == 4 and all(groups.count(g) == 4 for groups in seen for g in groups)
    for one_pass in (seen[0] + seen[1], seen[2] + seen[3]):
        assert sorted(set(one_pass)) == list(range(4, 12))
    assert row["clipped"] > 0 and row["logprob_gap"] < 1e-4


def test_dynamic_sampling_replaces_groups_with_no_spread():
    def only_odd(response, answer):
        return float(sum(response.encode())) if int(answer) % 2 else 0.0

    env = make_env(only_odd, shuffle=False)
    trainer = make_trainer(objective=wb.Objective(resample=5), env=env)
    seen, backward = [], trainer.loss.backward
    trainer.loss.backward = lambda batch: seen.append(batch) or backward(batch)
    trainer.step()
    assert [row["answer"] for row in seen[0]["row"]][::4] == ["1", "3", "5", "1"]
    assert trainer.run.metrics[0]["episodes"] == 48


def test_lora_leaves_the_base_alone_and_is_its_own_reference(tmp_path):
    tiny_policy().save(tmp_path / "base")
    policy = wb.TransformersWrapper.from_pretrained(
        tmp_path / "base", device="cpu", lora=2, max_new_tokens=4
    )
    trainer = make_trainer(policy=policy, kl=0.1, out=tmp_path / "run")
    run = trainer.train(3, progress=False)
    assert run.metrics[-1]["kl"] > 1e-5
    assert torch.equal(weights(trainer.reference), weights(tiny_policy()))
    live = {weight.data_ptr() for weight in policy.model.parameters()}
    assert all(weight.data_ptr() in live for weight in trainer.reference.model.parameters())

    again = wb.TransformersWrapper.from_pretrained(tmp_path / "run" / "model", device="cpu")
    row, mask = [torch.arange(2, 12)], [torch.arange(10) > 0]
    torch.testing.assert_close(again.log_probs(row, mask), policy.log_probs(row, mask))
    assert {w.shape for w in again.parameters()} == {w.shape for w in policy.parameters()}
    assert torch.equal(*(p.log_probs(row, mask)[0] for p in (again, again.reference())))


def test_mixed_precision_trains_float32_weights():
    policy = tiny_policy(max_new_tokens=4, autocast=torch.bfloat16)
    before = weights(policy)
    run = make_trainer(policy=policy).train(2, progress=False)
    assert weights(policy).dtype == torch.float32 and not torch.equal(weights(policy), before)
    assert run.config["precision"] == "bfloat16" and run.metrics[0]["logprob_gap"] < 0.2


def test_rounding_in_mixed_precision_is_not_clipped_as_if_the_policy_had_moved():
    policy = tiny_policy(autocast=torch.bfloat16)
    env = make_env(rows=["a long question " * 14, "another"])
    assert make_trainer(objective="gspo", policy=policy, env=env).step()["clipped"] == 0


def test_gradients_left_on_the_policy_are_not_trained():
    used = tiny_policy(max_new_tokens=4)
    used.model(torch.tensor([[5, 6]])).logits.sum().backward()
    assert make_trainer(policy=used).step()["grad_norm"] == make_trainer().step()["grad_norm"]


def test_schedules():
    def factors(**settings):
        return [wb.Settings(warmup=2, **settings).lr_factor(step) for step in range(1, 8)]

    assert factors() == [0.5, 1, 1, 1, 1, 1, 1]
    assert factors(schedule="linear", decay_steps=6) == [0.5, 1, 1, 0.75, 0.5, 0.25, 0]
    assert factors(schedule="cosine", decay_steps=6)[3] == pytest.approx((2 + math.sqrt(2)) / 4)
    assert make_trainer(warmup=4).step()["lr"] == 0.0025


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: dict(env=make_env(group_size=1)), "group_size=2"),
        (lambda: dict(env=wb.ChatEnv(ROWS)), "no reward"),
        (lambda: dict(policy=tiny_policy(temperature=0)), "temperature above 0"),
        (lambda: dict(sampler=tiny_policy(temperature=0.5)), "sampler 0.5"),
        (lambda: dict(policy=tiny_policy().reference()), "No weight"),
        (lambda: dict(objective="ppo"), "Choose from: grpo"),
        (lambda: dict(lr=math.nan), "lr must be"),
        (lambda: dict(minibatches=3), "4 groups a step"),
        (lambda: dict(passes=1.5), "passes must be a whole number"),
        (lambda: dict(policy=tiny_policy(autocast=torch.float16)), "underflow"),
        (lambda: dict(schedule="cosine"), "needs decay_steps"),
        (lambda: dict(resume=True), "needs out="),
        (lambda: dict(env=make_env(rows=["short", "x" * 2000])), r"prompts\[1\].*no room"),
    ],
)
def test_what_cannot_learn_is_refused_at_set_up(options, message):
    with pytest.raises(ValueError, match=message):
        make_trainer(**options())


def test_a_gradient_that_is_not_finite_stops_before_the_update():
    objective = wb.Objective(surrogate=lambda log_probs, old, advantages, mask: log_probs / 0)
    trainer = make_trainer(objective=objective)
    before = weights(trainer.policy)
    with pytest.raises(FloatingPointError, match="step 1 is not finite"):
        trainer.train(1, progress=False)
    assert torch.equal(weights(trainer.policy), before)


def test_tensorboard_gets_every_step(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = make_trainer(out=tmp_path, callbacks=[wb.TensorBoard()]).train(2, progress=False)
    logged = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("reward")
    assert [(e.step, e.value) for e in logged] == [(m["step"], m["reward"]) for m in run.metrics]


def memory_at_steps_50_and_300():
    import psutil

    sizes = {}

    def measure(run):
        if len(run.metrics) in (50, 300):
            gc.collect()
            tensors = sum(type(item) is torch.Tensor for item in gc.get_objects())
            sizes[len(run.metrics)] = tensors, psutil.Process().memory_info().rss

    env = make_env(letters, prompts_per_batch=2, group_size=3)
    make_trainer(env=env, lr=1e-5, kl=0.01, callbacks=[measure]).train(300, progress=False)
    return sizes


def test_memory_stays_flat_over_300_steps():
    # In a new process: the kernel goes on filling the huge pages that earlier tests asked for.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        sizes = pool.submit(memory_at_steps_50_and_300).result()
    assert sizes[300][0] <= sizes[50][0]
    assert sizes[300][1] - sizes[50][1] < 8 * 2**20
