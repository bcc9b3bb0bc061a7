"""A resumed run is the run that never stopped, or the user is told what to do instead."""

import shutil
from functools import partial
from importlib import metadata

import numpy as np
import pytest
import torch

import workbench as wb
from tests.runs.folders import contents
from tests.tiny import tiny_policy
from tests.training.setups import ROWS, letters, make_env, make_trainer, untimed, weights


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    tiny_policy().save(folder := tmp_path_factory.mktemp("base"))
    return folder


def load(folder, **options):
    options = dict(device="cpu", max_new_tokens=4, seed=0) | options
    return wb.TransformersWrapper.from_pretrained(folder, **options)


def assert_told(folder, message, **options):
    before = contents(folder)
    with pytest.raises((ValueError, FileExistsError), match=message) as told:
        make_trainer(**dict(out=folder, resume=True) | options)
    assert contents(folder) == before
    return str(told.value)


def interrupt_at_step_2(run):
    if len(run.metrics) == 2:
        raise KeyboardInterrupt


@pytest.mark.parametrize("kl", [0, 0.1])
@pytest.mark.parametrize("lora", [None, 2])
def test_running_a_cell_again_goes_on_or_gives_advice_that_works(base, tmp_path, lora, kl):
    fresh, run = partial(load, base, lora=lora), tmp_path / "run"
    whole = make_trainer(policy=fresh(), kl=kl)
    whole.train(3, progress=False)

    def assert_goes_on(policy):
        copy = shutil.copytree(run, tmp_path / str(len(list(tmp_path.iterdir()))))
        trainer = make_trainer(policy=policy, env=env, kl=kl, out=copy, resume=True)
        assert untimed(trainer.train(3, progress=False)) == untimed(whole.run)
        assert torch.equal(weights(policy), weights(whole.policy))

    kept, env = fresh(), make_env()
    first = make_trainer(policy=kept, env=env, kl=kl, out=run, callbacks=[interrupt_at_step_2])
    with pytest.raises(KeyboardInterrupt):
        first.train(3, progress=False)

    # The cell loads the model.
    assert "loading" not in assert_told(run, "resume=True", policy=fresh(), kl=kl, resume=False)
    assert_goes_on(fresh())
    # It does not, or it loads the run's own model.
    assert_told(run, "resume=True.*after loading the model again", policy=kept, kl=kl, resume=False)
    for trained in (kept, load(run / "model")):
        if kl or (lora and trained is not kept):  # Adapters from a folder have other names.
            assert_told(run, "Load the model again as it was when", policy=trained, kl=kl)
        else:
            assert_goes_on(trained)


def test_a_new_run_on_a_trained_policy_is_told(caplog):
    first = make_trainer()
    first.train(2, progress=False)
    assert "A new run" not in caplog.text
    make_trainer(policy=first.policy)
    assert "A new run begins from a policy that has been trained for 2 steps" in caplog.text


def test_a_run_from_saved_adapters_needs_those_adapters(base, tmp_path):
    for seed in (0, 1):
        policy, generator = load(base, lora=2), torch.Generator().manual_seed(seed)
        for weight in policy.parameters():
            weight.data.normal_(0, 0.05, generator=generator)
        policy.save(tmp_path / f"sft-{seed}")
    run = tmp_path / "run"
    whole = make_trainer(policy=load(tmp_path / "sft-0"), kl=0.02).train(3, progress=False)
    make_trainer(policy=load(tmp_path / "sft-0"), kl=0.02, out=run).train(2, progress=False)
    for other in (load(tmp_path / "sft-1"), load(run / "model"), load(base, lora=2)):
        assert_told(run, "other starting adapters", policy=other, kl=0.02)
    resumed = make_trainer(policy=load(tmp_path / "sft-0"), kl=0.02, out=run, resume=True)
    assert untimed(resumed.train(3, progress=False)) == untimed(whole)
    assert whole.metrics[2]["kl"] > 1e-4


def with_rope_theta(base):
    rope = {"rope_type": "default", "rope_theta": 5e5}
    return dict(policy=load(base, model_options={"rope_parameters": rope}))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (with_rope_theta, "rope_theta=10000.0, not 500000.0"),
        (lambda _: dict(env=make_env(seed=1)), "env.seed=0, not 1"),
        (lambda _: dict(env=make_env(max_tool_output=9)), "max_output=2000, not 9"),
        (lambda _: dict(env=make_env(user=lambda history: None, max_turns=1)), "user=None"),
        (lambda base: dict(policy=load(base, temperature=0.5)), "temperature=1.0, not 0.5"),
    ],
)
def test_a_setting_that_nobody_listed_is_compared(base, tmp_path, change, message):
    make_trainer(policy=load(base), out=tmp_path).train(1, progress=False)
    assert_told(tmp_path, message, **dict(policy=load(base)) | change(base))


def test_a_run_whose_env_was_swapped_needs_the_later_env(tmp_path):
    def harder():
        return make_env(rows=[row | {"prompt": f"harder {row['prompt']}"} for row in ROWS])

    trainer = make_trainer(out=tmp_path / "run")
    trainer.train(1, progress=False)
    trainer.env = harder()
    trainer.train(2, progress=False)
    assert_told(tmp_path / "run", "other training data. Resume with the data that it was last")
    copy = shutil.copytree(tmp_path / "run", tmp_path / "copy")
    resumed = make_trainer(env=harder(), out=copy, resume=True)
    assert untimed(resumed.train(3, progress=False)) == untimed(trainer.train(3, progress=False))


def test_a_reference_in_the_env_must_be_the_same_model(base, tmp_path):
    def parts(policy):
        env = make_env().append_transform(wb.KLRewardTransform(policy.reference()))
        return dict(policy=policy, env=env)

    first = make_trainer(**parts(load(base, lora=2)), out=tmp_path)
    first.train(2, progress=False)
    assert_told(tmp_path, "in transforms.1.reference with .*Load the model", **parts(first.policy))
    resumed = make_trainer(**parts(load(base, lora=2, seed=1)), out=tmp_path, resume=True)
    assert len(resumed.run.metrics) == 2


class Judge:
    def __init__(self, api_key, log, calls=0):
        self.api_key, self.log, self.calls = api_key, log, calls

    def __call__(self, response):
        self.calls += 1
        self.log.append(response)
        return letters(response)


def logging_to(log, response, scale=1):
    log.append(response)
    return letters(response) * scale


@pytest.mark.parametrize(
    ("before", "after", "changed"),
    [
        (Judge("secret", []), Judge("rotated", []), "fn.api_key, transforms.0.fn.calls"),
        (partial(logging_to, []), partial(logging_to, []), None),
        (partial(logging_to, [], scale=1), partial(logging_to, [], scale=2), "fn.scale"),
        (
            partial(logging_to, []),
            partial(logging_to, [], scale=2),
            "changed: transforms.0.fn.scale.",
        ),
        (letters, lambda response: 0.0, "fn.code"),
    ],
)
def test_a_change_in_ones_own_reward_is_named_but_allowed(tmp_path, caplog, before, after, changed):
    def trainer(reward, **options):
        env = wb.ChatEnv(ROWS, 4, 2).append_transform(wb.Reward(reward, name="judge"))
        return make_trainer(env=env, out=tmp_path, **options)

    trainer(before).train(1, progress=False)
    assert not any(b"secret" in raw for raw in contents(tmp_path).values())
    assert len(trainer(after, resume=True).run.metrics) == 1
    assert changed in caplog.text if changed else "have changed" not in caplog.text


def test_a_moved_model_and_other_limits_resume_in_silence(base, tmp_path, caplog):
    make_trainer(policy=load(base, lora=2), out=tmp_path / "run").train(1, progress=False)
    policy = load(shutil.copytree(base, tmp_path / "moved"), lora=2, token_budget=64)
    policy.model.config.use_cache, policy.model.config.pad_token_id = False, 0
    options = dict(env=make_env(tool_timeout=99), checkpoint_every=1, keep_checkpoints=3)
    trainer = make_trainer(policy=policy, out=tmp_path / "run", resume=True, **options)
    assert len(trainer.run.metrics) == 1 and "workbench" not in {r.name for r in caplog.records}


def test_an_upgraded_transformers_may_spell_the_settings_otherwise(base, tmp_path, caplog):
    make_trainer(policy=load(base), out=tmp_path).train(1, progress=False)
    policy, version = load(base), metadata.version
    policy.model.config.pretraining_tp, policy.model.config.new_setting = None, 1
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("importlib.metadata.version", lambda name: version(name) + ".1")
        assert len(make_trainer(policy=policy, out=tmp_path, resume=True).run.metrics) == 1
    assert "have changed: model.pretraining_tp." in caplog.text


def test_numpys_numbers_are_recorded_as_plain_ones(tmp_path):
    env = make_env(group_size=np.int64(8), seed=np.int64(1))
    make_trainer(env=env, out=tmp_path, lr=np.float32(0.25)).train(1, progress=False)
    assert_told(tmp_path, "env.seed=1, not 2", env=make_env(group_size=8, seed=2), lr=0.25)
    again = make_trainer(env=make_env(group_size=8, seed=1), out=tmp_path, resume=True, lr=0.25)
    assert len(again.run.metrics) == 1
    with pytest.raises(TypeError, match="group_size must be a whole number, not True"):
        make_env(group_size=True)


@pytest.mark.parametrize("lora", [None, 2])
def test_a_run_goes_on_on_hardware_that_computes_otherwise(base, tmp_path, caplog, lora):
    def in_16_bits(shift=0.0):
        policy = load(base, lora=lora, autocast=torch.bfloat16)
        for weight in policy.model.parameters():
            weight.data += shift
            weight.data = weight.data if weight.requires_grad else weight.data.bfloat16()
        return dict(policy=policy, kl=0.1)

    make_trainer(policy=load(base, lora=lora), kl=0.1, out=tmp_path).train(1, progress=False)
    assert_told(tmp_path, "another model" if lora else "importance_cap=None", **in_16_bits())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("workbench._base.devices.has_bfloat16", lambda device: True)
        assert_told(tmp_path, "another model", **in_16_bits(0.01))
        assert_told(tmp_path, "importance_cap=None, not 3", **in_16_bits(), importance_cap=3)
        make_trainer(**in_16_bits(), out=tmp_path, resume=True).train(2, progress=False)
    assert "importance_cap was None, and is now 2.0. precision was float32, and" in caplog.text
    back = make_trainer(policy=load(base, lora=lora), kl=0.1, out=tmp_path, resume=True)
    assert len(back.run.metrics) == 2 and "was last trained on cpu with bfloat16" in caplog.text


def test_steps_and_replies_past_their_limits_are_told(caplog):
    trainer = make_trainer(schedule="linear", warmup=0, decay_steps=1)
    trainer.train(1, progress=False)
    assert "learning rate" not in caplog.text
    assert trainer.train(2, progress=False).metrics[1]["lr"] == 0
    assert "The learning rate is 0 after decay_steps=1, so steps 2 to 2" in caplog.text
    make_trainer(policy=tiny_policy(max_new_tokens=5000))
    assert "max_new_tokens is 5000" in caplog.text and "context of 1024" in caplog.text


def test_compare_keeps_apart_a_stopped_run_and_a_run_on_other_data():
    def run(seed, rows=ROWS, **options):
        trainer = make_trainer(env=make_env(rows=rows, seed=seed), seed=seed, **options)
        try:
            return trainer.train(3, progress=False)
        except KeyboardInterrupt:
            return trainer.run

    runs = [run(0), run(1), run(2, callbacks=[interrupt_at_step_2]), run(3, ROWS[:3])]
    rows = wb.compare(runs, display=False).rows
    assert [(row["seeds"], row["stopped at"]) for row in rows] == [
        ("0, 1", "–"),
        ("2", "2"),
        ("3", "–"),
    ]
    assert rows[0]["data_digest"] == rows[1]["data_digest"] != rows[2]["data_digest"]
