"""``DistillTrainer`` and ``RewardTrainer`` on two real ranks, in one launch."""

import sys
from pathlib import Path

import pytest
import torch

import workbench as wb
from tests.tiny import tiny_model, tiny_policy
from tests.torchrun import torchrun
from tests.training import test_distillation as distillation
from tests.training import test_reward_trainer as reward
from tests.training.setups import HELD_OUT, make_env, untimed
from tests.transforms.test_reward_model import CHATS, save


def taught(base, **options):
    policy = tiny_policy(max_new_tokens=4, token_budget=40)
    return distillation.make(None, policy, eval_prompts=HELD_OUT, lr=1e-3, **options)


def taught_and_paid(base, **options):
    return distillation.make(make_env(), tiny_policy(max_new_tokens=4), lr=1e-3, **options)


def reward_model(base, **options):
    return reward.make(base, eval_pairs=reward.PAIRS[20:], lr=1e-3, **options)


def reward_adapters(base, **options):
    return reward.make(base, lora=2, batch_size=1, lr=1e-3, **options)


TRAINERS = taught, taught_and_paid, reward_model, reward_adapters


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    save(folder / "base", tiny_model())
    status, output = torchrun(2, "-m", "tests.distributed.test_teachers_and_rewards", folder)
    assert status == 0, output
    return folder


@pytest.mark.parametrize("make", TRAINERS)
def test_two_ranks_train_as_one_process_does(folder, make):
    trainer = make(folder / "base")
    one, two = trainer.train(3, progress=False), wb.Run.load(folder / make.__name__)
    assert two.config["ranks"] == 2
    for key in ("loss", "grad_norm"):
        wanted = [row[key] for row in one.metrics]
        assert [row[key] for row in two.metrics] == pytest.approx(wanted, rel=1e-3)
    if make in (taught, reward_model):
        assert two.summary["after"] == pytest.approx(one.summary["after"], rel=1e-3)
    if isinstance(trainer, wb.RewardTrainer):
        saved = wb.RewardModel.from_pretrained(two.path / "model").score(CHATS)
        torch.testing.assert_close(saved, trainer.model.score(CHATS), atol=1e-3, rtol=1e-3)


if __name__ == "__main__":
    root = Path(sys.argv[1])
    for make in TRAINERS:
        whole = make(root / "base")
        assert all(hasattr(weight, "full_tensor") for weight in whole.policy.parameters())
        make(root / "base", out=root / make.__name__).train(2, progress=False)
        resumed = make(root / "base", out=root / make.__name__, resume=True)
        runs = [untimed(each.train(3, progress=False)) for each in (whole, resumed)]
        assert runs[0] == runs[1]
    with pytest.raises(ValueError, match="whole teacher"):
        distillation.make(teacher=wb.shard(tiny_policy()))
