"""A run goes from one device to another, and the device's random numbers go with it."""

import torch

import workbench as wb
from tests.runs.folders import Walk
from tests.tiny import tiny_policy
from tests.training.setups import make_trainer, weights
from workbench.cli import training
from workbench.cli.main import main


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


def test_the_demo_computes_in_float32_unless_its_run_began_otherwise(card, tmp_path, monkeypatch):
    tiny_policy().save(tmp_path / "base")
    monkeypatch.setattr(training, "DEFAULT_MODEL", str(tmp_path / "base"))

    def demo(out, *flags):
        flags = ["--task", "guess", "--steps", "1", "--prompts", "1", *flags]
        assert main(["demo", "--out", str(tmp_path / out), *flags]) == 0
        return wb.Run.load(tmp_path / out).config["precision"]

    assert demo("new") == demo("new", "--resume") == "float32"
    with monkeypatch.context() as patch:  # The first release left the precision to the device.
        patch.setattr(training, "_began_in_bfloat16", lambda _: True)
        first = demo("old")
    assert demo("old", "--resume") == first == ("bfloat16" if card.mode == "cuda" else "float32")
