"""Programs that store something and go on from it. Like ``programs``, they are only added to."""

import os
from contextlib import chdir, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch
from tensordict import NonTensorData, TensorDict

import workbench as wb
from tests.released import programs
from tests.released.programs import make_policy, make_trainer


@contextmanager
def lora_trainer(**options):
    policy = make_policy(lora=2, small=True)
    with TemporaryDirectory() as folder, chdir(folder):
        # When peft saves adapters, it asks the hub for any base model that it cannot find here.
        policy.model.config.save_pretrained("base")
        yield make_trainer(
            policy=policy, kl=0.1, eval_prompts=programs.HELD_OUT, lr=1e-2, **options
        )


@contextmanager
def local_ray():
    import ray

    with pytest.MonkeyPatch.context() as patch:
        # An actor imports this file, and the same package as this process.
        folders = [Path(wb.__file__).parents[1], Path(__file__).parents[2]]
        patch.setenv("PYTHONPATH", os.pathsep.join(map(str, folders)))
        patch.delenv("RAY_ADDRESS", raising=False)
        wb.start_ray(num_cpus=1, num_gpus=0, object_store_memory=100 << 20)
    try:
        yield
    finally:
        ray.shutdown()


@contextmanager
def async_trainer(**options):
    make = partial(make_policy, small=True)
    with local_ray(), wb.RolloutWorkers(programs.make_env, make) as workers:
        yield wb.AsyncGRPOTrainer(make(), workers, lr=1e-2, warmup=0, max_age=1, **options)


TRAINERS = {"lora": lora_trainer, "async": async_trainer}


def buffer(storage, sampler):
    return lambda: wb.ReplayBuffer(storage(10), sampler(), batch_size=4, seed=0)


BUFFERS = {
    "list_random": buffer(wb.ListStorage, wb.RandomSampler),
    "tensor_without_replacement": buffer(wb.LazyTensorStorage, wb.SamplerWithoutReplacement),
    "tensor_prioritized": buffer(wb.LazyTensorStorage, wb.PrioritizedSampler),
    "memmap_slices": buffer(wb.LazyMemmapStorage, partial(wb.SliceSampler, 2)),
    "ragged_groups": buffer(wb.RaggedTokenStorage, partial(wb.GroupSampler, max_age=2)),
}


def items(buffer, start, stop):
    ragged, rows = isinstance(buffer.storage, wb.RaggedTokenStorage), []
    for n in range(start, stop):
        fields = dict(number=n, group=n // 2, policy_version=n // 4, text=f"item {n}")
        fields["tokens"] = NonTensorData(torch.arange(1 + n % 3)) if ragged else torch.arange(2) + n
        rows.append(TensorDict(fields | {"next": {"done": torch.tensor([n % 3 == 2])}}))
    return rows


def use_buffer(buffer):
    """Leave a buffer wrapped around, in the middle of a pass, with its sampler's state changed."""
    for item in items(buffer, 0, 13):
        buffer.add(item)
    if isinstance(buffer.sampler, wb.PrioritizedSampler):
        buffer.update_priority(torch.tensor([1, 5]), torch.tensor([9.0, 4.0]))
    if isinstance(buffer.sampler, wb.GroupSampler):
        buffer.sampler.policy_version = 3
    buffer.sample()


def go_on_with_buffer(buffer):
    contents = [f"{buffer[i]['text']}: {buffer[i]['tokens'].tolist()}" for i in range(len(buffer))]
    drawn = [buffer.sample()["number"].tolist() for _ in range(3)]
    slots = [buffer.add(item) for item in items(buffer, 13, 16)]
    drawn += [buffer.sample()["number"].tolist() for _ in range(3)]
    return {"contents": contents, "slots": slots, "drawn": drawn}


class Walk(wb.EnvBase):
    observation_spec = wb.Composite(observation=wb.Unbounded(2))
    action_spec = wb.Bounded(-2.0, 2.0, shape=(2,))

    def _reset(self, td):
        self.place = torch.rand(2, generator=self.generator)
        return TensorDict(observation=self.place)

    def _step(self, td):
        self.place = self.place + td["action"] * torch.rand(2, generator=self.generator)
        return TensorDict(observation=self.place, reward=self.place[:1], terminated=False)


def halve(observation):
    return observation / 2


def transformed_walk():
    return wb.TransformedEnv(
        Walk(),
        wb.ActionScaling(),
        wb.Compose(wb.FunctionTransform(halve), wb.ObservationNorm()),
        wb.CatFrames(2),
        wb.RewardScaling(scale=2.0),
        wb.RewardSum(),
        wb.StepCounter(3),
        wb.RenameTransform("step_count", "steps"),
    )


def shorter(completions, **_):
    return [-float(len(completion)) for completion in completions]


def rewarded_chat():
    return wb.TransformedEnv(
        wb.ChatEnv(programs.ROWS, group_size=2, prompts_per_batch=3, seed=5),
        wb.Reward(programs.letters),
        wb.ShapedCorrectnessReward(),
        wb.TRLReward(shorter, conversational=False),
        wb.KLRewardTransform(make_policy(small=True)),
    )


ENVS = {
    "transforms": transformed_walk,
    "gym": lambda: wb.GymEnv("CartPole-v1"),
    "gym_vector": lambda: wb.GymEnv("CartPole-v1", num_envs=2),
    "serial": lambda: wb.SerialEnv(1, Walk),
    "parallel": lambda: wb.ParallelEnv(1, partial(wb.GymEnv, "CartPole-v1")),
    "chat": lambda: wb.ChatEnv(programs.ROWS, group_size=1, prompts_per_batch=5, seed=3),
    "chat_rewards": rewarded_chat,
    "ray": lambda: wb.TransformedEnv(Walk(), wb.RayTransform(wb.ObservationNorm)),
}


@contextmanager
def open_env(name):
    with local_ray() if name == "ray" else nullcontext(), ENVS[name]() as env:
        yield env


def go_on_with_env(env):
    """What the next rollout holds that depends on the env's state."""
    if hasattr(env, "prompts"):
        batch = wb.episodes(env.rollout(policy=make_policy(small=True, temperature=0)))
        return {"group": batch["group"].tolist(), "row": [row["answer"] for row in batch["row"]]}
    rollout = env.rollout(4, break_when_any_done=False)
    keys = ("observation", "action")
    return {key: rollout[key].flatten().tolist() for key in keys}
