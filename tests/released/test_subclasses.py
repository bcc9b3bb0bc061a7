"""Users' subclasses, and their assignments to a trainer, work as they did in release 0.1.0."""

import pytest
import torch

import workbench as wb
from tests.released.programs import HELD_OUT, ROWS, make_env, make_policy, make_trainer
from tests.tiny import plain_log_probs


class OwnPolicy(wb.ChatPolicy):
    """Its ``sample`` has two arguments, and reads the temperature and generator from ``self``."""

    device = torch.device("cpu")

    def __init__(self):
        wrapper = make_policy()
        super().__init__(wrapper.format, context_length=None, temperature=0.8, max_new_tokens=2)
        self.model, self.generator = wrapper.model, torch.Generator().manual_seed(99)
        self.calls, self.synced = [], []

    def sample(self, prompts, max_new_tokens):
        self.calls.append((self.temperature, self.generator.initial_seed()))
        return list(map(self.reply, prompts, max_new_tokens))

    def reply(self, prompt, limit):
        tokens, scores = prompt, []
        while len(scores) < limit and not (scores and int(tokens[-1]) in self.format.stop_ids):
            logits = self.model(input_ids=tokens[None]).logits[0, -1]
            log_probs = (logits / (self.temperature or 1)).log_softmax(0)
            token = log_probs.argmax()[None]
            if self.temperature:
                token = torch.multinomial(log_probs.exp(), 1, generator=self.generator)
            tokens, scores = torch.cat([tokens, token]), [*scores, log_probs[token]]
        reason = "stop" if int(tokens[-1]) in self.format.stop_ids else "length"
        return wb.Sample(tokens[len(prompt) :], torch.cat(scores), reason)

    def log_probs(self, tokens, masks, *, temperature=None):
        rows = (plain_log_probs(self.model, row, temperature or self.temperature) for row in tokens)
        return [row * mask for row, mask in zip(rows, masks, strict=True)]

    def sync(self, source):
        self.model.load_state_dict(source.model.state_dict())
        self.version = source.version
        self.synced.append(source.version)


def weights(policy):
    return torch.cat([weight.detach().flatten() for weight in policy.model.parameters()])


def test_evaluation_lends_an_own_policy_its_temperature_and_seed():
    policy, env = OwnPolicy(), make_env()
    generator, state = policy.generator, policy.generator.get_state()
    greedy = wb.evaluate(policy, env, HELD_OUT)
    assert greedy.replies == wb.evaluate(make_policy(max_new_tokens=2), env, HELD_OUT).replies
    wb.evaluate(policy, env, HELD_OUT, samples=2, temperature=1.5, seed=4)
    assert policy.calls == [(0, 0), (1.5, 4)]
    assert policy.temperature == 0.8 and policy.generator is generator
    assert torch.equal(generator.get_state(), state)


def test_an_own_sampler_is_seeded_synced_and_resumed(tmp_path):
    def train(steps, **options):
        trainer = make_trainer(sampler=OwnPolicy(), seed=3, eval_prompts=HELD_OUT, **options)
        trainer.train(steps, progress=False)
        return trainer

    whole = train(2)
    assert whole.sampler.synced == [0, 1, 2]
    assert whole.sampler.calls == [(0, 0), (0.8, 3), (0.8, 3), (0, 0)]
    assert torch.equal(weights(whole.sampler), weights(whole.policy))
    assert not torch.equal(weights(whole.policy), weights(make_policy()))
    assert max(row["logprob_gap"] for row in whole.run.metrics) < 1e-4
    train(1, out=tmp_path)
    assert torch.equal(weights(train(2, out=tmp_path, resume=True).policy), weights(whole.policy))


def test_the_loss_gives_an_own_policy_the_gradient_of_the_wrapper():
    own, wrapper = OwnPolicy(), make_policy()
    batch = wb.episodes(make_env().rollout(policy=own))
    batch["advantage"] = torch.linspace(-1, 1, len(batch))
    for policy in (own, wrapper):
        wb.GRPOLoss(policy).backward(batch)
    for mine, theirs in zip(own.model.parameters(), wrapper.parameters(), strict=True):
        assert theirs.grad.any()
        torch.testing.assert_close(mine.grad, theirs.grad, atol=1e-5, rtol=1e-3)


def test_train_calls_a_subclass_step_and_keeps_what_it_adds(tmp_path):
    class Counting(wb.GRPOTrainer):
        def step(self):
            row = super().step()
            row["doubled"] = 2 * row["step"]
            return row

    run = Counting(make_policy(), make_env(), out=tmp_path).train(2, progress=False)
    assert [row["doubled"] for row in run.metrics] == [2, 4]
    assert wb.Run.load(tmp_path).metrics == run.metrics


def test_steps_by_hand_count_towards_train():
    by_hand, whole = make_trainer(), make_trainer()
    assert by_hand.step()["step"] == 1
    assert len(by_hand.train(2, progress=False).metrics) == 2
    whole.train(2, progress=False)
    assert torch.equal(weights(by_hand.policy), weights(whole.policy))


@pytest.fixture
def trainer(tmp_path):
    """One step into its run."""
    trainer = make_trainer(out=tmp_path, warmup=0)
    trainer.train(1, progress=False)
    return trainer


def test_an_assigned_env_gives_the_next_episodes(trainer):
    env = wb.ChatEnv(ROWS, group_size=3, prompts_per_batch=1)
    trainer.env = env.append_transform(wb.Reward(lambda response: 7.0))
    row = trainer.train(2, progress=False).metrics[1]
    assert (row["reward"], row["episodes"]) == (7, 3)


def test_an_assigned_learning_rate_is_used(trainer):
    before, trainer.lr = weights(trainer.policy), 0.0
    row = trainer.train(2, progress=False).metrics[1]
    assert row["lr"] == 0 and row["grad_norm"] > 0
    assert torch.equal(weights(trainer.policy), before)


def test_an_assigned_optimizer_makes_the_update(trainer):
    before = weights(trainer.policy)
    trainer.optimizer = torch.optim.SGD(trainer.policy.parameters(), lr=123.0)
    row = trainer.train(2, progress=False).metrics[1]
    length = trainer.lr * min(row["grad_norm"], 1)  # The trainer sets the rate, and clips.
    assert (weights(trainer.policy) - before).norm().item() == pytest.approx(length, rel=1e-2)


def test_an_assigned_loss_gives_the_gradient(trainer):
    class Marked(wb.GRPOLoss):
        def backward(self, batch):
            result = super().backward(batch)
            for weight in trainer.policy.parameters():
                weight.grad.zero_()
            return result

    trainer.loss = Marked(trainer.policy)
    first, second = trainer.train(2, progress=False).metrics
    assert first["grad_norm"] > 0 and second["grad_norm"] == 0


def test_an_appended_callback_is_called_after_each_step(trainer):
    seen = []
    trainer.callbacks.append(lambda run: seen.append((run, len(run.metrics))))
    trainer.train(3, progress=False)
    assert seen == [(trainer.run, 2), (trainer.run, 3)]
