"""On a real Ray. An actor takes seconds to start, so the tests share one Ray and two workers."""

import copy
import ipaddress
import os
import pickle
import shutil
import signal
import socket
import subprocess
import sys
import time
import traceback
from functools import partial
from pathlib import Path

import psutil
import pytest
import ray
import torch
from tensordict import TensorDict

import workbench as wb
from tests.tiny import plain_log_probs, tiny_model, tiny_policy, tiny_tokenizer
from tests.training.setups import HELD_OUT, ROWS, correct, letters, make_env, untimed, weights
from workbench.cluster import workers as ray_workers
from workbench.cluster.actor import ActorLostError, with_gpus
from workbench.cluster.worker import Worker, pack
from workbench.distributed import sync
from workbench.runs import metrics
from workbench.wrappers.loading import with_lora

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module", autouse=True)
def address():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(ROOT))  # For the actors to import these tests.
        patch.delenv("RAY_ADDRESS", raising=False)
        patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)  # Ray only counts these two GPUs.
        started = wb.start_ray(num_cpus=2, num_gpus=2, object_store_memory=100 << 20)
    yield started
    ray.shutdown()


def obeying(folder, response):
    """``letters``, which logs each call, and does once what a file in the folder is named for."""
    with open(folder / "calls", "a") as log:
        log.write(".")
    for fault in ("die", "hang", "raise"):
        try:
            (folder / fault).unlink()
        except FileNotFoundError:
            continue
        if fault == "raise":
            raise ZeroDivisionError("the judge fell over")
        time.sleep(3600) if fault == "hang" else os.kill(os.getpid(), signal.SIGKILL)
    return letters(response)


def obeying_env(folder):
    return make_env(partial(obeying, folder)).append_transform(wb.Reward(correct, weight=0))


@pytest.fixture(scope="module")
def orders(tmp_path_factory):
    return tmp_path_factory.mktemp("orders")


@pytest.fixture(scope="module")
def pool(address, orders):
    def other_weights():
        return wb.TransformersWrapper(tiny_model(seed=1), tiny_tokenizer())

    with wb.RolloutWorkers(partial(obeying_env, orders), other_weights, 2) as workers:
        yield workers


@pytest.fixture
def workers(pool, orders, monkeypatch):
    monkeypatch.setattr(ray_workers, "BUCKET_BYTES", 40_000)  # Three buckets.
    pool.env, pool.timeout, pool.retries = obeying_env(orders), 300, 2
    yield pool
    pool.ahead()


def trainer_on(workers, objective="grpo", policy=None, prompts=4, **options):
    workers.env = make_env(prompts_per_batch=prompts).append_transform(wb.Reward(correct, weight=0))
    policy = policy or tiny_policy(max_new_tokens=4, temperature=0.8)
    return wb.AsyncGRPOTrainer(policy, workers, objective, **dict(lr=1e-2, warmup=0) | options)


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def asked(batches):
    return [
        (group, row["answer"])
        for batch in batches
        for group, row in zip(batch["group"].tolist(), batch["row"], strict=True)
    ]


def assert_each_group_once(run):
    """The prompts and group ids are those that one env gives in one process."""
    env, policy = make_env(prompts_per_batch=run.config["prompts"]), tiny_policy(max_new_tokens=1)
    expected = [wb.episodes(env.rollout(policy=policy)) for _ in run.metrics]
    assert asked(run.rollout(row["step"]) for row in run.metrics) == asked(expected)


def assert_sampled_by(model, batch, temperature):
    for row in batch:
        mask = row["masks", "full"]
        expected = plain_log_probs(model, row["tokens", "full"], temperature)[mask]
        torch.testing.assert_close(row["log_probs", "full"][mask], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("bound", "lags"), [(0, [0] * 4), (1, [0, 1, 1, 1]), (2, [0, 1, 2, 2])])
def test_stale_batches_keep_to_the_bound_and_are_corrected(workers, bound, lags):
    trainer = trainer_on(workers, max_staleness=bound)
    models = [copy.deepcopy(trainer.policy.model)]
    trainer.callbacks.append(lambda run: models.append(copy.deepcopy(trainer.policy.model)))
    run = trainer.train(4, progress=False)

    assert [row["staleness"] for row in run.metrics] == lags
    assert max(row["logprob_gap"] for row in run.metrics) < 1e-4
    assert_each_group_once(run)
    last = run.rollout(4)
    assert_sampled_by(models[3 - bound], last, 0.8)
    ratios = [
        (plain_log_probs(models[3], row["tokens", "full"], 0.8) - row["log_probs", "full"])[
            row["masks", "full"]
        ].exp()
        for row in last
    ]
    assert (torch.cat(ratios).max() > 2) == (bound > 0)
    weighted = torch.stack([ratio.clamp(max=2).mean() for ratio in ratios]) * last["advantage"]
    assert run.metrics[-1]["loss"] == pytest.approx(-weighted.mean().item(), abs=1e-4)


def test_workers_sample_ahead_unasked_but_no_further_than_the_bound(workers, orders):
    (calls := orders / "calls").write_text("")
    policy = tiny_policy(max_new_tokens=2)
    workers.collect(policy, max_staleness=1)
    wait_until(lambda: len(calls.read_text()) == 32)  # Two batches, though one was asked for.
    assert len(workers.ahead()) == 1
    assert len(calls.read_text()) == 32

    policy.version += 2
    batch = workers.collect(policy, max_staleness=1)
    assert batch["policy_version"].unique().tolist() == [2]
    assert batch["group"].unique().tolist() == [4, 5, 6, 7]


def test_a_tiny_model_learns_from_stale_batches(workers):
    run = trainer_on(workers, minibatches=2, lr=5e-3).train(16, progress=False)
    rewards = [row["reward"] for row in run.metrics]
    assert sum(rewards[-3:]) / 3 > sum(rewards[:3]) / 3 + 0.3


def test_resampling_takes_later_batches_within_the_bound(workers):
    policy = tiny_policy(max_new_tokens=1)
    run = trainer_on(workers, "dapo", policy, max_staleness=2).train(3, progress=False)
    groups = torch.cat([run.rollout(step)["group"] for step in (1, 2, 3)]).tolist()
    assert len(groups) > 48 and groups == [n // 4 for n in range(len(groups))]
    assert max(row["staleness"] for row in run.metrics) <= 2


def test_adapters_reach_the_workers_merged(workers):
    policy = wb.TransformersWrapper(with_lora(tiny_model(), 2, 0), tiny_tokenizer())
    policy.max_new_tokens = 3
    for weight in policy.parameters():
        weight.data.normal_(0, 0.05, generator=torch.Generator().manual_seed(0))
    assert_sampled_by(policy.model, workers.collect(policy), 1.0)


@pytest.mark.parametrize("bound", [1, 2])
def test_a_resumed_run_equals_an_unbroken_one(workers, tmp_path, bound):
    options = dict(max_staleness=bound, eval_prompts=HELD_OUT, kl=0.01)
    whole = trainer_on(workers, **options)
    whole.train(4, progress=False)
    trainer_on(workers, out=tmp_path / "run", **options).train(2, progress=False)
    shutil.copytree(tmp_path / "run", tmp_path / "bare")
    resumed = trainer_on(workers, out=tmp_path / "run", resume=True, **options)
    resumed.train(4, progress=False)

    assert torch.equal(weights(resumed.policy), weights(whole.policy))
    saved = wb.Run.load(tmp_path / "run")
    assert untimed(saved) == untimed(whole.run)
    assert saved.summary == whole.run.summary and saved.summary["after"]["prompts"] == 5
    assert (saved.config["max_staleness"], saved.config["importance_cap"]) == (bound, 2)

    shutil.rmtree(tmp_path / "bare" / "checkpoints" / "step-000002" / "ahead")
    run = trainer_on(workers, out=tmp_path / "bare", resume=True, **options).train(4, False)
    assert [row["staleness"] for row in run.metrics] == [0, 1, 0, 1]
    assert_each_group_once(run)


def test_a_reward_error_is_raised_with_its_cause_and_training_can_go_on(workers, orders, tmp_path):
    trainer = trainer_on(workers, out=tmp_path, max_staleness=0)
    trainer.train(1, progress=False)
    (orders / "raise").touch()
    with pytest.raises(wb.TransformError, match=r"(?s)in obeying.*the judge fell over") as told:
        trainer.train(3, progress=False)
    assert "\x1b" not in "".join(traceback.format_exception(told.value))
    assert trainer.run.checkpoint_steps == [1]
    assert_each_group_once(trainer.train(3, progress=False))


def test_max_staleness_may_be_changed_between_steps(workers):
    trainer = trainer_on(workers, max_staleness=0, importance_cap=2.0)
    trainer.train(2, progress=False)
    trainer.max_staleness = 1
    assert [row["staleness"] for row in trainer.train(4, progress=False).metrics] == [0, 0, 0, 1]


def test_max_staleness_may_be_changed_on_resuming(workers, tmp_path, caplog):
    trainer_on(workers, out=tmp_path).train(1, progress=False)
    trainer = trainer_on(workers, out=tmp_path, resume=True, max_staleness=0, importance_cap=2.0)
    assert_each_group_once(trainer.train(3, progress=False))
    trainer_on(workers, max_staleness=0).max_staleness = 1
    assert "does not correct for stale batches" in caplog.text


def test_new_workers_go_on_where_the_last_stopped_and_a_new_env_is_refused(workers):
    trainer = trainer_on(workers, max_staleness=0)
    trainer.train(1, progress=False)
    with pytest.raises(ValueError, match="this one would not be used"):
        trainer.env = make_env()
    others = copy.copy(workers)  # They have the same actors, which saves starting more.
    others.env = make_env()
    trainer.workers = others
    assert_each_group_once(trainer.train(2, progress=False))
    assert trainer.env is others.env


def test_each_worker_asks_for_a_gpu_of_its_own(workers, monkeypatch):
    def seen(worker):
        return os.environ["CUDA_VISIBLE_DEVICES"]

    assert {actor.result(actor.submit(seen), 300) for actor in workers._actors} == {"0", "1"}
    assert with_gpus({}, 1) == {}  # None is left, and asking for one would wait for ever.
    monkeypatch.setattr("workbench.cluster.actor.gpu_count", lambda: 4)
    assert [with_gpus({}, count)["num_gpus"] for count in (1, 3, 5)] == [1, 0.5, 0.333]
    assert with_gpus({"num_gpus": 0}, 1) == {"num_gpus": 0}


def test_an_env_whose_prompts_cannot_be_shared_out_is_refused(workers):
    class Curriculum:
        next_prompts = state_dict = load_state_dict = observe = print

    for make, message in [
        (lambda: make_env(rows=Curriculum()), "PromptSource.*hears no rewards"),
        (lambda: wb.MixedEnv(a=make_env(), b=make_env()), "MixedEnv.*GRPOTrainer"),
    ]:
        with pytest.raises(TypeError, match=message):
            wb.RolloutWorkers(make, tiny_policy)
        workers.env = make()
        with pytest.raises(TypeError, match=message):
            workers.collect(tiny_policy())


def test_a_ray_that_cannot_be_kept_to_this_machine_is_not_started(monkeypatch):
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    monkeypatch.setattr(ray, "init", lambda *args, **options: pytest.fail("It was started."))
    monkeypatch.delattr("ray._private.node.Node.start_api_server")
    with pytest.raises(RuntimeError, match="cannot keep it to this machine"):
        wb.start_ray("local")


def test_an_interrupt_between_sampling_and_training_skips_no_group(workers, monkeypatch):
    trainer = trainer_on(workers)
    trainer.train(1, progress=False)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(metrics, "staleness", lambda *_: signal.raise_signal(signal.SIGINT))
        trainer.train(3, progress=False)
    assert_each_group_once(trainer.train(3, progress=False))


def test_a_worker_killed_in_mid_rollout_is_replaced(workers, orders):
    trainer = trainer_on(workers)
    trainer.train(1, progress=False)
    workers.ahead()
    before = set(workers.pids)
    (orders / "die").touch()
    run = trainer.train(4, progress=False)

    assert [row["restarts"] for row in run.metrics] == [0, 0, 1, 0]
    assert len(set(workers.pids) - before) == 1
    assert [row["staleness"] for row in run.metrics] == [0, 1, 1, 1]
    assert_each_group_once(run)


def test_a_hung_worker_with_no_retries_ends_the_run_with_its_checkpoint_whole(
    workers, orders, tmp_path
):
    trainer = trainer_on(workers, out=tmp_path, prompts=1)
    trainer.train(1, progress=False)
    hung = workers.pids[0]
    (orders / "hang").touch()
    trainer.step()
    wait_until(lambda: not (orders / "hang").exists())
    workers.timeout, workers.retries = 0.2, 0
    with pytest.raises(ActorLostError, match=r"Rollout worker 0 gave no answer in 0\.2 s"):
        trainer.train(4, progress=False)

    workers.timeout = 300
    resumed = trainer_on(workers, out=tmp_path, resume=True, prompts=1)
    assert len(resumed.run.metrics) == 2
    assert torch.equal(weights(resumed.policy), weights(trainer.policy))
    assert_each_group_once(resumed.train(4, progress=False))
    assert not psutil.pid_exists(hung)


def test_a_worker_with_other_prompts_is_refused(workers):
    workers.collect(tiny_policy(max_new_tokens=1))
    workers.env = make_env(rows=ROWS[::-1])
    with pytest.raises(ValueError, match="differ in their prompts"):
        workers.collect(tiny_policy())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(hidden_size=16), "has no model.embed_tokens.weight of shape"),
        (dict(num_hidden_layers=3), "has a weight that the policy lacks"),
        (dict(rms_norm_eps=0.1), "gives log-probs up to"),
    ],
)
def test_a_sampler_of_another_model_is_refused(settings, message):
    policy = tiny_policy()
    worker = Worker(
        make_env, lambda: wb.TransformersWrapper(tiny_model(**settings), tiny_tokenizer())
    )
    with pytest.raises(ValueError, match=message):
        worker.load(pack(list(sync.weights(policy.model))))
        worker.finish(sync.probe(policy), 0)


def test_bad_arguments_are_refused_before_any_actor_starts():
    with pytest.raises(TypeError, match="pass functions"):
        wb.RolloutWorkers(make_env, tiny_policy())
    with pytest.raises(ValueError, match="needs 3 GPU, but the local Ray has 2"):
        wb.RolloutWorkers(make_env, tiny_policy, 3, options={"num_gpus": 1})
    with socket.socket() as held, pytest.raises(TypeError, match="inside the function"):
        wb.RolloutWorkers(make_env, lambda: held)
    with pytest.raises(TypeError, match="RolloutWorkers"):
        wb.AsyncGRPOTrainer(tiny_policy(), make_env())
    with pytest.raises(TypeError, match="lambda"):
        wb.RayTransform(wb.StepCounter(3))
    with pytest.raises(RuntimeError, match="already uses the Ray"):
        wb.start_ray(num_cpus=1)


def test_a_ray_buffer_does_what_a_local_one_does(tmp_path):
    def arguments():
        return wb.RaggedTokenStorage(8), wb.PrioritizedSampler(), 4

    def use(buffer, folder):
        seen = [buffer.extend(TensorDict(x=torch.arange(10.0), batch_size=[10]))]
        seen += [buffer.add(TensorDict(x=torch.tensor(-1.0))), len(buffer), buffer.cursor]
        buffer.update_priority(torch.tensor([0, 1]), torch.tensor([9.0, 5.0]))
        buffer.sampler.beta, buffer.batch_size = 0.25, 6
        assert buffer.append_transform(lambda batch: batch.set("y", batch["x"] * 2)) is buffer
        batch, info = buffer.sample(return_info=True)
        seen += [batch.to_dict(), info, buffer[1:3].to_dict(), buffer.priorities]
        buffer.save(folder)
        buffer.clear()
        with pytest.raises(IndexError, match="The buffer is empty"):
            buffer.sample()
        return [*seen, next(iter(buffer.load(folder))).to_dict(), buffer.sampler.beta]

    remote = wb.RayReplayBuffer(*arguments(), seed=0)
    local = wb.ReplayBuffer(*arguments(), seed=0)
    torch.testing.assert_close(use(remote, tmp_path / "a"), use(local, tmp_path / "b"))
    assert repr(remote) == f"Ray{local!r}"

    pickle.loads(pickle.dumps(remote)).clear()
    assert len(remote) == 0
    remote.close()
    with pytest.raises(ActorLostError, match="lost its items"):
        for _ in range(1000):  # The kill takes a moment to arrive.
            len(remote)


class Jitter(wb.Transform):
    in_keys = out_keys = ("observation",)
    inverse_keys = ("action",)

    def forward(self, td):
        td["observation"] = td["observation"] + torch.rand((), generator=self.generator)

    def inverse(self, td):
        td["action"] = -td["action"]


def test_a_transform_in_an_actor_gives_the_local_results_and_state():
    remote = wb.RayTransform(Jitter)
    ours, theirs = (wb.TransformedEnv(wb.GymEnv("Pendulum-v1"), t) for t in (remote, Jitter()))
    assert (ours.rollout(3, seed=0) == theirs.rollout(3, seed=0)).all()
    assert remote.state_dict() == theirs.transforms[0].state_dict()
    with pytest.raises(wb.TransformError, match="'observation' is not there"):
        remote(TensorDict(other=torch.zeros(1)))
    remote.close()


def test_a_reference_in_an_actor_joins_the_graph_and_outlives_a_kill(tmp_path, caplog):
    def reference():
        if ray.get_runtime_context().get_actor_id():  # As if its model were on a GPU.
            torch.get_device_module().memory_allocated = lambda: 1
        (tmp_path / "pid").write_text(str(os.getpid()))
        return wb.KLRewardTransform(wb.TransformersWrapper(tiny_model(seed=1), tiny_tokenizer()))

    def rewards(kl):
        env = make_env().append_transform(wb.Reward(correct, name="kl")).append_transform(kl)
        env.concurrent = True
        assert env.graph.nodes[2].after == {} and len(env.without_shaping().transforms) == 2
        policy = tiny_policy(max_new_tokens=3, temperature=0.7)
        for _ in range(2):
            batch = wb.episodes(env.rollout(policy=policy))
            yield batch["reward"], batch["rewards", "kl_2"], batch["ref_log_probs", "full"][0]

    expected = rewards(reference())
    found = rewards(remote := wb.RayTransform(reference))
    torch.testing.assert_close(next(found), next(expected))
    assert "a GPU that its actor did not ask Ray for" in caplog.text
    first = int((tmp_path / "pid").read_text())
    assert first != os.getpid()
    os.kill(first, signal.SIGKILL)
    torch.testing.assert_close(next(found), next(expected))
    assert int((tmp_path / "pid").read_text()) != first
    remote.close()


def test_a_local_ray_listens_only_on_loopback_and_runs_no_dashboard(workers):
    ours, hosts, commands = psutil.Process().children(recursive=True), [], []
    for process in [psutil.Process(), *ours]:
        try:
            commands += process.cmdline()[:3]
            links = process.net_connections("inet")
            if process.pid == os.getpid():  # Another test may have left a download's socket open.
                links = [link for link in links if link.status == psutil.CONN_LISTEN]
            hosts += [link.laddr.ip for link in links]
        except psutil.NoSuchProcess:
            continue
    assert any(command.endswith("raylet") for command in commands) and len(hosts) > 5
    assert not [command for command in commands if command.endswith("dashboard.py")]
    assert all(ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback for host in hosts)


def test_another_process_joins_by_address(address):
    script = """
import sys, socket, pytest, ray, workbench as wb
with socket.socket() as silent, pytest.raises(ConnectionError, match="No Ray answers"):
    silent.bind(("127.0.0.1", 0))
    wb.start_ray(f"127.0.0.1:{silent.getsockname()[1]}")
with pytest.raises(ValueError, match="not a Ray address"):
    wb.start_ray("no port")
print(wb.start_ray(sys.argv[1]), ray.cluster_resources()["CPU"])
"""
    done = subprocess.run([sys.executable, "-c", script, address], capture_output=True, timeout=120)
    assert done.stdout.split() == [address.encode(), b"2.0"], done.stderr.decode()
