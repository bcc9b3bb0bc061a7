"""Each trainer, export and the views give on the device what they give on the CPU."""

import re

import pytest
import torch
from transformers import AutoModelForCausalLM

import workbench as wb
from tests.envs.chat.games import Dice
from tests.tiny import tiny_model, tiny_tokenizer
from tests.training.setups import HELD_OUT, correct, make_env, untimed

NUMBER = re.compile(r"[-+]?\d+(?:\.\d+)?(?:e-\d+)?")
PAIRS = [{"prompt": f"{n}?", "chosen": "yes", "rejected": f"no {n}"} for n in range(4)]
SHOWN = [{"prompt": pair["prompt"], "completion": pair["rejected"]} for pair in PAIRS]


class TwoRolls(Dice):
    turns = 2


def env(**options):
    return make_env(prompts_per_batch=2, **options)


def game():
    return wb.GameEnv(TwoRolls, 4, 2)


def grpo(load, **options):
    judged = env().append_transform(wb.Reward(correct))
    options |= dict(kl=0.1, entropy=0.01, minibatches=2, eval_prompts=HELD_OUT[:2])
    return wb.GRPOTrainer(load(), judged, **options)


def learned_rewards(load, **options):
    terms = load(wb.RewardModel), wb.KLRewardTransform(load(teacher=True), coef=0.1)
    return wb.GRPOTrainer(load(), wb.TransformedEnv(wb.ChatEnv(["a"], 4, 1), *terms), **options)


TRAINERS = {
    "grpo": grpo,
    "lora": lambda load, **o: wb.GRPOTrainer(load(lora=2), env(), "gspo", kl=0.1, **o),
    "turns": lambda load, **o: wb.GRPOTrainer(load(), game(), credit="tree", branch="turns", **o),
    "tokens": lambda load, **o: wb.GRPOTrainer(load(), game(), credit="turn", branch="tokens", **o),
    "learned rewards": learned_rewards,
    "sft": lambda load, **o: wb.SFTTrainer(load(), SHOWN, eval_rows=SHOWN, batch_size=2, **o),
    "dpo": lambda load, **o: wb.DPOTrainer(load(), PAIRS, eval_pairs=PAIRS, batch_size=2, **o),
    "reward model": lambda load, **o: wb.RewardTrainer(
        load(wb.RewardModel), PAIRS, eval_pairs=PAIRS, batch_size=2, **o
    ),
    "distillation": lambda load, **o: wb.DistillTrainer(load(), env(), load(teacher=True), **o),
}


@pytest.fixture(scope="module")
def loader(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for seed in (0, 1):
        tiny_model(seed=seed, num_hidden_layers=1).save_pretrained(folder / str(seed))
        tiny_tokenizer().save_pretrained(folder / str(seed))

    def on(**hardware):
        def load(kind=wb.TransformersWrapper, teacher=False, **options):
            options |= {} if kind is wb.RewardModel else {"max_new_tokens": 3}
            return kind.from_pretrained(folder / str(int(teacher)), seed=0, **hardware, **options)

        return load

    return on


def gradient(trainer):
    return torch.cat([weight.grad.cpu().flatten() for weight in trainer.policy.parameters()])


@pytest.mark.parametrize("name", TRAINERS)
def test_in_float32_two_steps_are_those_of_the_cpu(card, loader, name):
    found, wanted = (
        TRAINERS[name](loader(device=device, dtype="float32"), lr=1e-4, warmup=0)
        for device in ("sim", "cpu")
    )
    runs = [trainer.train(1, progress=False) for trainer in (found, wanted)]
    found.step(), wanted.step()  # Unlike `train`, this leaves the gradients in place.
    assert found.policy.device.type == "sim" and not card.copies_from_freed
    for ours, theirs in zip(*map(untimed, runs), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-4, nan_ok=True)
    assert (gradient(found) - gradient(wanted)).norm() < 1e-3 * gradient(wanted).norm()


@pytest.mark.parametrize("name", TRAINERS)
def test_in_bfloat16_a_step_is_taken(card, loader, name):
    """Rounding changes what is sampled, so only trainers on written data are compared."""
    if card.mode != "cuda":
        pytest.skip("This device computes in float32.")
    trainer = TRAINERS[name](loader())
    row = trainer.step()
    assert trainer.policy.autocast == torch.bfloat16
    assert row["grad_norm"] > 0 and row.get("logprob_gap", 0) < 0.1
    if name in ("sft", "dpo", "reward model"):
        (plain := TRAINERS[name](loader(device="cpu"))).step()
        assert (gradient(trainer) - gradient(plain)).norm() < 0.1 * gradient(plain).norm()


def test_a_run_on_the_device_is_exported_for_the_cpu(card, loader, tmp_path):
    policy = loader()(lora=2)
    trainer = wb.SFTTrainer(policy, SHOWN, batch_size=2, out=tmp_path / "run", lr=0.1, warmup=0)
    tokens = torch.arange(2, 12)

    def scores(scorer):
        return scorer.log_probs([tokens], [tokens > 2])[0].detach().cpu()

    before, run = scores(policy), trainer.train(1, progress=False)
    model = AutoModelForCausalLM.from_pretrained(wb.export(run, tmp_path / "out"))
    exported = scores(wb.TransformersWrapper(model, tiny_tokenizer()))
    tolerance = 0.1 if policy.autocast else 1e-4
    assert (exported - scores(policy)).abs().max() < tolerance < (exported - before).abs().max() / 3


def test_the_views_take_policies_and_values_on_the_device(loader):
    def pages(device):
        load = loader(device=device, dtype="float32")
        policy, teacher = load(), load(teacher=True)
        batch = wb.episodes(game().rollout(policy=policy))
        colors = wb.colors.change(teacher, policy), wb.colors.teacher_kl(policy, teacher)
        own = [row.to(device) for row in wb.credit.by_tree(batch)]
        views = [wb.show(batch, color, display=False) for color in ("entropy", own, *colors)]
        return [
            *views,
            wb.show(
                PAIRS, wb.colors.implicit_reward(policy, teacher), policy=policy, display=False
            ),
            wb.show_tree(batch, own, display=False),
            wb.browse(batch, display=False),
            wb.playground(policy, teacher, samples=1, display=False),
        ]

    for found, wanted in zip(pages("sim"), pages("cpu"), strict=True):
        assert NUMBER.sub("", found.html) == NUMBER.sub("", wanted.html)
        ours, theirs = ([*map(float, NUMBER.findall(view.html))] for view in (found, wanted))
        assert ours == pytest.approx(theirs, rel=0.02, abs=0.011)  # The last digit that is shown.


def test_check_passes(loader):
    report = wb.check(loader()())
    assert report.ok, report
