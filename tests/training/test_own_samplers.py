"""A sampler of the user's own is seeded and checked as a wrapper is."""

import pytest
import torch

import workbench as wb
from tests.tiny import tiny_policy
from tests.training.setups import HELD_OUT, correct, make_trainer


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
