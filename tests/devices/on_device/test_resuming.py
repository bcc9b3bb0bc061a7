"""A run goes from one device to another, and the device's random numbers go with it."""

import torch

import workbench as wb
from tests.runs.folders import Walk
from tests.tiny import tiny_policy
from tests.training.setups import make_trainer, weights


def test_the_devices_generator_is_saved_and_callbacks_leave_it_alone(tmp_path):
    def draw(_):
        return torch.randn((), device="sim").cpu()

    def train(seed, steps, **options):
        torch.manual_seed(seed)
        return wb.Loop(draw, Walk(), **options).train(steps, progress=False).metrics

    train(0, 2, out=tmp_path, callbacks=[draw])
    assert train(1, 4, out=tmp_path, resume=True) == train(0, 4) != train(1, 4)


def test_a_run_goes_to_the_device_and_comes_back(tmp_path, caplog):
    tiny_policy().save(tmp_path / "base")
    reached = None
    for steps, device in enumerate(["cpu", "sim", "cpu"], 1):
        policy = wb.TransformersWrapper.from_pretrained(
            tmp_path / "base", device=device, max_new_tokens=4
        )
        trainer = make_trainer(policy=policy, out=tmp_path / "run", resume=steps > 1)
        assert reached is None or torch.equal(weights(policy).cpu(), reached)
        assert len(trainer.train(steps, progress=False).metrics) == steps
        reached = weights(policy).cpu()
    assert "last trained on cpu" in caplog.text and "last trained on sim" in caplog.text
