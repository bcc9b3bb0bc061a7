"""Two FSDP2 ranks do what one process does.

Starting ranks is slow, so one ``torchrun`` runs this file's ``on_ranks``, and the tests read what
it found. Where they can, they compare that with the same function, called in one process.
"""

import copy
import json
import os
import random
import signal
import sys
from pathlib import Path

import psutil
import pytest
import torch
from torch.testing import assert_close

import workbench as wb
from tests.runs.test_stored_runs import copy_sample, trainer_for
from tests.tiny import tiny_model, tiny_policy, tiny_tokenizer
from tests.torchrun import torchrun
from tests.training.setups import HELD_OUT, ROWS, correct, letters, make_env, make_trainer, untimed
from workbench.cli.main import main
from workbench.distributed import ranks, sync
from workbench.wrappers import loading

# name: (family, the policy's options, the loss's options, rows with an advantage)
CASES = {
    "uneven": ("llama", dict(token_budget=40), dict(objective="dapo"), range(11)),
    "an idle rank": ("llama", {}, {}, [5]),
    "an idle weight": ("llama", {}, {}, [5]),
    "padded": ("gpt2", dict(path="padded", token_budget=150), dict(objective="gspo"), range(7)),
    "scaled head": ("granite", dict(gradient_checkpointing=True), dict(entropy=0.1), range(3)),
    "experts": ("qwen3_moe", {}, dict(objective="dr_grpo"), [0, 1, 11]),
    "lora": ("llama", dict(token_budget=40), {}, range(9)),
    "one graph": ("llama", dict(token_budget=40), {}, range(12)),
}
SETTINGS = dict(kl=0.1, passes=2, minibatches=2, max_age=1, warmup=3, lr=1e-3, eval_every=2)


class Sometimes(torch.nn.Module):
    """Has a weight that a pass of one token leaves out, as it might an expert."""

    def __init__(self, inner):
        super().__init__()
        self.inner, self.bias = inner, torch.nn.Parameter(torch.zeros(32))

    def forward(self, states):
        return self.inner(states + self.bias if states.shape[-2] > 1 else states)


def gradients(case):
    family, options, objective, moved = CASES[case]
    model = tiny_model(family)
    if case == "an idle weight":
        model.model.layers[0].mlp = Sometimes(model.model.layers[0].mlp)
    if case == "lora":
        model = loading.with_lora(model, 2, seed=0)
    policy = wb.TransformersWrapper(model, tiny_tokenizer(), max_new_tokens=8, seed=0, **options)
    wb.shard(policy)
    env = make_env(rows=["a", "a much longer question " * 2, "other"], prompts_per_batch=3)
    batch = wb.episodes(wb.on_first_rank(env.rollout, policy=policy))
    for row, mask in enumerate(batch["masks", "full"]):  # Replies of many lengths.
        mask[len(mask) - row % 5 :] = False
    batch["advantage"] = torch.tensor([(row - 3.5) * (row in moved) for row in range(12)])
    loss, before = wb.GRPOLoss(policy, **objective), policy.tokens_computed
    if case == "one graph":
        (value := loss(batch)).backward()
        report = {"loss": value.item()}
    else:
        report = loss.backward(batch)
    return {
        "replies": list(batch["response"]),
        "report": report,
        "gradients": [ranks.whole(weight.grad) for weight in policy.parameters()],
        "work": policy.tokens_computed - before,
        "path": policy.path,
    }


def rounded_gradient(autocast):
    batch = wb.episodes(make_env().rollout(policy=tiny_policy()))
    batch["advantage"] = torch.linspace(-1, 1, len(batch))
    policy = wb.shard(tiny_policy(autocast=autocast))
    wb.GRPOLoss(policy, importance_cap=2.0).backward(batch)
    return torch.cat([ranks.whole(weight.grad).flatten() for weight in policy.parameters()])


def own_loop():
    """As in docs/sharding.md."""
    policy, env = wb.shard(tiny_policy(max_new_tokens=4)), make_env()
    optimizer, loss = torch.optim.AdamW(policy.parameters(), 1e-3), wb.GRPOLoss(policy)
    for _ in range(2):
        batch = wb.episodes(wb.on_first_rank(env.rollout, policy=policy))
        batch["advantage"] = wb.group_advantages(batch["reward"], group=batch["group"])
        loss.backward(batch)
        optimizer.step()
        optimizer.zero_grad()
    return [ranks.whole(weight) for weight in policy.parameters()]


def noisy(response):
    return letters(response) + random.random()


def start(out, reward=noisy, resume=False, **options):
    random.seed(resume + ranks.rank())
    rows = [row | {"unpicklable": lambda: None} for row in ROWS]
    env = make_env(reward, rows).append_transform(wb.Reward(correct, weight=0))
    options = SETTINGS | options
    return make_trainer(env=env, out=out, resume=resume, eval_prompts=HELD_OUT, **options)


def outcome(trainer, steps):
    run = trainer.train(steps, progress=False) if steps else trainer.run
    state, weights = trainer.optimizer.state, trainer.policy.parameters()
    return {
        "metrics": untimed(run),
        "summary": run.summary,
        "weights": [ranks.whole(weight) for weight in weights],
        "moments": [ranks.whole(moment) for w in weights for _, moment in sorted(state[w].items())],
    }


def next_replies(trainer):
    return list(wb.episodes(trainer.env.rollout(policy=trainer.policy))["response"])


def error_of(function, *args):
    try:
        function(*args)
    except (Exception, KeyboardInterrupt) as error:
        return f"{type(error).__name__}: {error}"


def on_ranks(folder):
    written = set()

    def watch(event, args):
        writes = event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)
        if (writes or event == "os.rename") and str(folder) in str(args[0]):
            written.add(Path(args[0]).name)

    sys.addaudithook(watch)
    found = {case: gradients(case) for case in CASES}
    found["own loop"] = own_loop()
    trainer = start(folder / "on two")
    found["two steps"] = outcome(trainer, 2)
    found["share"] = [
        sum(w.to_local().numel() for w in weights) / sum(w.numel() for w in weights)
        for weights in (trainer.policy.parameters(), list(trainer.reference.model.parameters()))
    ]
    resumed = start(folder / "on one", resume=True)
    found["from one"], found["afterwards"] = outcome(resumed, 4), next_replies(resumed)
    found["from three"] = outcome(trainer_for(folder / "format-1", resume=True), 0)
    found["overwrite"] = error_of(start, folder / "on two")
    own_row = [torch.tensor([5, 6 + ranks.rank()])]
    found["other rows"] = error_of(trainer.policy.sample, own_row, [1])

    sampler = tiny_policy(max_new_tokens=4)
    env = make_env().append_transform(wb.KLRewardTransform(trainer.reference, 0.1))
    found["sampler"] = outcome(make_trainer(env=env, sampler=sampler), 2)
    found["rounded"] = rounded_gradient(torch.bfloat16)
    mixed = tiny_policy(max_new_tokens=4, autocast=torch.bfloat16)
    found["bfloat16"] = outcome(make_trainer(policy=mixed), 2)

    def fails(response):
        return letters(response) / (len(trainer.run.metrics) < 1)

    trainer = make_trainer(fails, out=folder / "reward fails")
    found["reward fails"] = error_of(trainer.train, 3, False)

    def breaks_off(policy):
        next(sync.weights(policy.model))
        raise ConnectionError("the server is gone")

    trainer = make_trainer(out=folder / "sync fails", sampler=sampler)
    sampler.sync = breaks_off
    found["sync fails"] = error_of(trainer.train, 3, False)
    trainer = make_trainer(out=folder / "interrupted")
    if ranks.rank():
        trainer.optimizer.register_step_post_hook(lambda *_: signal.raise_signal(signal.SIGINT))
    found["interrupted"] = error_of(trainer.train, 3, False)

    flags = "--steps 1 --prompts 3 --group-size 2 --max-new-tokens 4 --lora 2"
    paths = ["--model", folder / "format-1" / "base", "--out", folder / "command"]
    found["command"] = main(["train", *map(str, [folder / "data.jsonl", *paths]), *flags.split()])
    found["written"] = sorted(written)
    listening = psutil.Process().net_connections() + psutil.Process().parent().net_connections()
    found["addresses"] = sorted({c.laddr.ip for c in listening if c.status == "LISTEN"})
    torch.save(found, folder / f"rank-{ranks.rank()}.pt")

    def out_of_memory(*_):
        if ranks.rank() and trainer.run.metrics and torch.is_grad_enabled():
            raise MemoryError("on one rank only")

    trainer = make_trainer(out=folder / "crash", checkpoint_every=1)
    trainer.policy.model.model.layers[0].register_forward_hook(out_of_memory)
    trainer.train(3, progress=False)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("sharded")


@pytest.fixture(scope="module")
def job(folder):
    start(folder / "on one").train(2, progress=False)
    copy_sample("format-1", folder, sharded=True)
    (folder / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    return torchrun(2, "-m", "tests.distributed.test_sharded", folder)


@pytest.fixture(scope="module")
def found(folder, job):
    assert (folder / "rank-1.pt").exists(), job[1]
    return [torch.load(folder / f"rank-{rank}.pt") for rank in (0, 1)]


@pytest.fixture(scope="module")
def unbroken():
    trainer = start(None)
    outcomes = {steps: copy.deepcopy(outcome(trainer, steps)) for steps in (2, 4)}
    return outcomes | {"afterwards": next_replies(trainer)}


def assert_same_run(got, wanted):
    assert got["summary"] == wanted["summary"]
    for key in ("metrics", "weights", "moments"):
        assert_close(got[key], wanted[key], rtol=1e-3, atol=2e-5)


def saved_steps(folder):
    return [path.name for path in (folder / "checkpoints").iterdir()]


@pytest.mark.parametrize("case", CASES)
def test_two_ranks_give_the_samples_and_gradients_of_one_process(found, case):
    wanted = gradients(case)
    assert max(gradient.abs().max() for gradient in wanted["gradients"]) > 0.01
    for got in (rank[case] for rank in found):
        assert got["replies"] == wanted["replies"]
        assert got["path"] == ("padded" if case == "padded" else "tree")
        assert got["report"] == pytest.approx(wanted["report"], abs=1e-5)
        assert_close(got["gradients"], wanted["gradients"], rtol=1e-4, atol=1e-5)
    work = [rank[case]["work"] for rank in found]
    assert work[0] != work[1]
    assert work == [wanted["work"], 1] if "idle" in case else max(work) < wanted["work"]


def test_each_rank_holds_half_of_the_policy_and_of_the_reference(found):
    assert [rank["share"] for rank in found] == [[0.5, 0.5]] * 2


def test_a_run_on_two_ranks_is_the_run_of_one_process(found, folder, unbroken):
    assert_same_run(found[0]["two steps"], unbroken[2])
    assert found[1]["two steps"]["metrics"] == found[0]["two steps"]["metrics"]
    assert_same_run(found[1]["two steps"], unbroken[2])


def test_so_is_a_loop_of_ones_own(found):
    assert_close(found[1]["own loop"], own_loop(), rtol=1e-3, atol=2e-5)


def test_one_process_resumes_from_two_ranks(found, folder, unbroken):
    saved = wb.TransformersWrapper.from_pretrained(folder / "on two" / "model", device="cpu")
    assert_close(saved.parameters(), found[0]["two steps"]["weights"], rtol=0, atol=0)
    files = sorted(path.suffix for path in folder.glob("on two/checkpoints/*/*"))
    # A buffer and the list of digests have no suffix, and there is no pickle.
    assert files == ["", "", ".json", ".safetensors", ".safetensors"]
    trainer = start(folder / "on two", resume=True)
    assert_close(outcome(trainer, 0)["moments"], found[0]["two steps"]["moments"], rtol=0, atol=0)
    assert_same_run(outcome(trainer, 4), unbroken[4])


def test_two_ranks_resume_from_one_process(found, folder, unbroken):
    assert_same_run(found[1]["from one"], unbroken[4])
    assert untimed(wb.Run.load(folder / "on one")) == found[1]["from one"]["metrics"]


def test_the_script_may_go_on_with_the_env_after_training(found, unbroken):
    assert [rank["afterwards"] for rank in found] == [unbroken["afterwards"]] * 2


def test_two_ranks_resume_from_three(found, tmp_path):
    wanted = outcome(trainer_for(copy_sample("format-1", tmp_path, False), resume=True), 0)
    for key in ("weights", "moments"):
        assert_close(found[1]["from three"][key], wanted[key], rtol=0, atol=0)


def test_a_separate_sampler_is_synced_and_a_reward_may_use_a_sharded_model(found):
    kl = wb.KLRewardTransform(tiny_policy().reference(), 0.1)
    wanted = outcome(make_trainer(env=make_env().append_transform(kl)), 2)
    assert_close(found[1]["sampler"]["metrics"], wanted["metrics"], rtol=1e-3, atol=2e-5)


def test_mixed_precision_trains_float32_shards(found):
    got = found[0]["bfloat16"]
    assert {weight.dtype for weight in got["weights"]} == {torch.float32}
    wanted = rounded_gradient(None)
    assert 1e-4 < (found[0]["rounded"] - wanted).norm() / wanted.norm() < 0.05
    assert 1e-4 < max(row["logprob_gap"] for row in got["metrics"]) < 0.2  # It is 16-bit rounding.


def test_the_other_ranks_write_only_their_shards(found):
    assert "metrics.jsonl" in found[0]["written"]
    assert [Path(name).suffix for name in found[1]["written"]] == [".safetensors"]


def test_the_command_line(found, folder):
    assert [rank["command"] for rank in found] == [0, 0]
    run = wb.Run.load(folder / "command")
    assert run.config["ranks"] == 2 and len(run.rollout(1)) == 6
    assert (run.path / "model" / "adapter_model.safetensors").exists()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("overwrite", "already holds a run"),
        ("other rows", "different rows"),
        ("reward fails", "division by zero"),
        ("sync fails", "ConnectionError: the server is gone"),
        ("interrupted", "KeyboardInterrupt"),
    ],
)
def test_every_rank_gets_the_error(found, fault, message):
    assert all(message in rank[fault] for rank in found)


@pytest.mark.parametrize("fault", ["reward fails", "sync fails", "interrupted", "crash"])
def test_the_last_whole_step_is_kept(found, folder, fault):
    assert saved_steps(folder / fault) == ["step-000001"]


def test_an_error_on_one_rank_ends_the_job(found, job):
    assert job[0] == 1 and "MemoryError: on one rank only" in job[1]


def test_one_machine_listens_on_its_loopback_address_only(found):
    assert [rank["addresses"] for rank in found] == [["127.0.0.1"]] * 2


if __name__ == "__main__":
    on_ranks(Path(sys.argv[1]))
