"""Buffers, returns and the classic losses give on the device what they give on the CPU."""

import copy
import inspect
from contextlib import nullcontext
from unittest import mock

import pytest
import torch

import workbench as wb
from tests.devices.simulation import operators
from tests.objectives.classic.helpers import NAMES, ON_POLICY, build, steps


def close(found, wanted):
    assert found.is_sim
    torch.testing.assert_close(found.cpu(), wanted, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "discrete"), [(name, False) for name in NAMES] + [(name, True) for name in ON_POLICY]
)
def test_a_loss_and_its_gradient(name, discrete):
    plain, batch = build(name, size=6, discrete=discrete)
    batch["valid"], batch["priority_weight"] = torch.arange(6) < 5, torch.rand(6)
    loss, reports = copy.deepcopy(plain).to("sim"), []
    for each, device in ((loss, "sim"), (plain, "cpu")):
        with same_noise():
            reports.append(each(batch.to(device)))
        reports[-1]["loss"].backward()
    for key, wanted in reports[1].items():
        close(reports[0][key], wanted)
    for ours, theirs in zip(loss.parameters(), plain.parameters(), strict=True):
        if theirs.grad is not None:
            close(ours.grad, theirs.grad)
    rollout = steps(2, 3)
    ours, theirs = (
        wb.EpsilonGreedyPolicy(each.q) if name == "dqn" else each.policy for each in (loss, plain)
    )
    close(ours.greedy(rollout.to("sim"))["action"], theirs.greedy(rollout.copy())["action"])
    assert ours(rollout.to("sim"))["action"].is_sim
    if name in ON_POLICY:
        found, wanted = loss.with_advantages(rollout.to("sim")), plain.with_advantages(rollout)
        close(found["advantage"], wanted["advantage"])


def same_noise():
    """A block in which the device draws from the CPU's generator, from a fixed seed."""
    torch.manual_seed(0)
    return mock.patch.object(operators, "_own_generator", nullcontext)


@pytest.mark.parametrize("estimator", [wb.gae, wb.td_lambda_return, wb.td1_return, wb.td0_return])
@pytest.mark.parametrize("gamma", [0.9, torch.linspace(0.5, 1, 9)[:, None]], ids=["one", "each"])
def test_returns(estimator, gamma):
    value, next_value = torch.randn(2, 3, 9, 1)
    given = {**steps(3, 9)["next"], "value": value, "next_value": next_value, "gamma": gamma}
    given = {k: v for k, v in given.items() if k in inspect.signature(estimator).parameters}
    found = estimator(**{k: v.to("sim") if torch.is_tensor(v) else v for k, v in given.items()})
    for ours, theirs in zip(found, estimator(**given), strict=True):
        close(ours, theirs)


SAMPLERS = {
    "random": wb.RandomSampler,
    "passes": wb.SamplerWithoutReplacement,
    "priorities": wb.PrioritizedSampler,
    "slices": lambda: wb.SliceSampler(2),
    "groups": wb.GroupSampler,
}
STORAGES = {
    "on the device": lambda: wb.LazyTensorStorage(12, device="sim"),
    "on the host": lambda: wb.LazyTensorStorage(12),
    "list": lambda: wb.ListStorage(12),
    "memmap": lambda: wb.LazyMemmapStorage(12),
    "ragged": lambda: wb.RaggedTokenStorage(12),
}


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_buffer_takes_items_from_the_device_and_is_saved(tmp_path, storage, sampler):
    def make(storage):
        return wb.ReplayBuffer(STORAGES[storage](), SAMPLERS[sampler](), 4, seed=0)

    torch.manual_seed(0)
    items = steps(16).update(
        {"group": torch.arange(16) // 2, "policy_version": torch.zeros(16).long()}
    )
    buffer, plain = make(storage), make("on the host")
    for each, device in ((buffer, "sim"), (plain, "cpu")):
        each.extend(items[:10].to(device))
        each.extend(list(items[10:].to(device)))
        if sampler == "priorities":
            each.update_priority(
                torch.arange(3, device=device), torch.full([3], 9.0, device=device)
            )
    buffer.save(tmp_path)
    wanted = plain.sample()
    for each in (buffer, make(storage).load(tmp_path)):
        found = each.sample()
        assert (found.cpu() == wanted).all() and each._repr_html_()
        assert storage != "on the device" or all(v.is_sim for v in found.values(True, True))


def test_a_sum_tree_answers_on_the_device():
    tree, slots = wb.SumTree(4), torch.tensor([0, 2], device="sim")
    tree.update(slots, torch.tensor([1.0, 3.0], device="sim"))
    close(tree[slots].float(), torch.tensor([1.0, 3.0]))
    close(tree.search(torch.tensor([0.5, 1.5], device="sim")), slots.cpu())


class Learner:
    def __init__(self, device):
        self.loss = build("dqn")[0].to(device)
        self.optimizer = torch.optim.Adam(self.loss.parameters(), 1e-2)
        storage = wb.LazyTensorStorage(8, device=device)
        self.buffer = wb.ReplayBuffer(storage, wb.PrioritizedSampler(), 4, seed=0)

    def update(self, new):
        self.buffer.extend(new)
        report = self.loss(batch := self.buffer.sample())
        self.optimizer.zero_grad()
        report["loss"].backward()
        self.optimizer.step()
        self.loss.update_targets()
        self.buffer.update_priority(batch["index"], report["td_error"])
        return {"loss": report["loss"]}

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        pass


def test_a_classic_loss_trains_and_resumes_on_the_loop(tmp_path):
    batches = build("dqn", size=16)[1].split(4)

    def losses(device, steps, **options):
        loop = wb.Loop(lambda step: batches[step - 1], Learner(device), **options)
        return [row["loss"] for row in loop.train(steps, progress=False).metrics]

    losses("sim", 2, out=tmp_path)
    assert losses("sim", 4, out=tmp_path, resume=True) == pytest.approx(losses("cpu", 4), rel=1e-4)
