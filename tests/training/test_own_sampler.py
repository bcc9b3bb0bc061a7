"""A sampler of the user's own works, or the user is told what it lacks."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import workbench as wb
from tests.tiny import tiny_policy
from tests.training.setups import HELD_OUT, correct, make_trainer, weights
from workbench.wrappers.tree.model import TreeModel


class Module(torch.nn.Module):
    temperature = 1.0

    def __init__(self, edit=list):
        super().__init__()
        self.inner, self.edit = tiny_policy(), edit

    def sample(self, prompts, max_new_tokens, sampling):
        return self.edit(self.inner.sample(prompts, max_new_tokens, sampling))

    def load_weights(self, bucket):
        self.inner.load_weights(bucket)

    def finish_sync(self, expected, version):
        return self.inner.finish_sync(expected, version)


@pytest.mark.filterwarnings("ignore:The reward is not just")
def test_a_module_can_be_the_generator():
    trainer = make_trainer(sampler=Module(), eval_prompts=["held out"], warmup=0)
    assert max(row["logprob_gap"] for row in trainer.train(2, progress=False).metrics) < 1e-4
    assert torch.equal(weights(trainer.sampler.inner), weights(trainer.policy))


def each(**edits):
    return lambda samples: [
        replace(s, **{name: edit(getattr(s, name)) for name, edit in edits.items()})
        for s in samples
    ]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (each(tokens=lambda x: x.repeat(2), log_probs=lambda x: x.repeat(2)), "max_new_tokens was"),
        (each(log_probs=lambda x: x[1:]), "a log-prob per token"),
        (each(tokens=lambda x: x[None], log_probs=lambda x: x[None]), "Give one row"),
        (lambda samples: samples[1:], "15 replies to 16 prompts"),
    ],
)
def test_replies_that_were_not_asked_for_are_refused(edit, message):
    with pytest.raises(ValueError, match=message):
        make_trainer(sampler=Module(edit)).step()


@pytest.mark.parametrize("method", ["load_weights", "finish_sync"])
def test_half_a_receiver_is_refused(method):
    sampler = SimpleNamespace(sample=tiny_policy().sample, **{method: print})
    with pytest.raises(TypeError, match="needs both load_weights"):
        make_trainer(sampler=sampler)


def test_a_fault_that_sampling_and_training_share_shows_in_every_step(monkeypatch):
    trainer, stock = make_trainer(minibatches=2), TreeModel.hidden
    assert trainer.step()["logprob_gap"] < 1e-4
    monkeypatch.setattr(TreeModel, "hidden", lambda *args: 1.1 * stock(*args))
    assert all(trainer.step()["logprob_gap"] > 0.05 for _ in range(2))


class Holding:
    """Has a wrapper, and draws from a generator of its own."""

    def __init__(self, wrapper):
        self.wrapper, self.generator = wrapper, torch.Generator().manual_seed(99)

    def sample(self, prompts, max_new_tokens, sampling):
        own = wb.Sampling(sampling.temperature, self.generator)
        return self.wrapper.sample(prompts, max_new_tokens, own)

    def sync(self, policy):
        self.wrapper.sync(policy)


class Forwarding:
    def __init__(self, wrapper):
        self.wrapper = wrapper

    def __getattr__(self, name):
        return getattr(self.wrapper, name)


class Calling(Forwarding):
    def __call__(self, td):
        return self.wrapper(td)


KINDS = pytest.mark.parametrize("kind", [Holding, Forwarding, Calling])


def replies(trainer):
    run = trainer.train(2, progress=False)
    return list(run.rollout()["response"]), run.summary["after"]


@KINDS
def test_it_samples_evaluates_and_resumes_as_the_policy_would(kind, tmp_path):
    def trainer(**options):
        return make_trainer(correct, seed=3, eval_prompts=HELD_OUT, **options)

    def own(**options):
        return trainer(sampler=kind(tiny_policy(max_new_tokens=4, seed=7)), out=tmp_path, **options)

    first = own()
    generator = first.sampler.generator
    first.train(1, progress=False)
    assert first.sampler.generator is generator and first.sampler.wrapper.temperature == 1
    assert replies(own(resume=True)) == replies(trainer())


@KINDS
def test_another_format_is_refused(kind):
    with pytest.raises(ValueError, match="The sampler has another chat template"):
        make_trainer(sampler=kind(tiny_policy(max_new_tokens=4, inline_tools=True)))


def test_a_forwarded_temperature_is_checked():
    with pytest.raises(ValueError, match=r"the sampler 0\.5"):
        make_trainer(sampler=Calling(tiny_policy(temperature=0.5)))


def test_an_attribute_that_is_only_named_generator_is_left_alone():
    class Named:
        generator = tiny_policy()

        def sample(self, *arguments):
            return self.generator.sample(*arguments)

    assert make_trainer(sampler=Named()).step()["logprob_gap"] < 1e-4
