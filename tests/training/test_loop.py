"""An algorithm of the user's own gets all that the built-in trainers get."""

import inspect
import json
import random
import signal
from collections import Counter, defaultdict, namedtuple
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torch import nn

import workbench as wb
from tests.tiny import tiny_policy
from tests.training.setups import make_env, make_trainer, untimed, weights


class GAN:
    """Two modules and two optimisers."""

    def __init__(self):
        self.maker = nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 1))
        self.judge = nn.Sequential(nn.Linear(1, 8), nn.Dropout(0.1), nn.Tanh(), nn.Linear(8, 1))
        self.make = torch.optim.Adam(self.maker.parameters(), 1e-2, betas=(0.5, 0.9))
        groups = [{"params": self.judge[0].parameters(), "lr": 0.1}, {"params": self.judge[3].bias}]
        self.learn = torch.optim.SGD(groups, 0.05, momentum=0.9)

    def update(self, real):
        fake = self.maker(torch.randn(len(real), 2))
        judged = (self.judge(fake.detach()) - self.judge(real)).sigmoid().mean()
        self.learn.zero_grad()
        judged.backward()
        self.learn.step()
        self.make.zero_grad()
        (made := -self.judge(fake).mean()).backward()
        self.make.step()
        return {"judge": judged, "maker": made.item()}

    def state_dict(self):
        return {name: part.state_dict() for name, part in vars(self).items()}

    def load_state_dict(self, state):
        for name, part in vars(self).items():
            part.load_state_dict(state[name])


class LiveGAN(GAN):
    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        assert state["maker"] is self.maker


class Numbers:
    def __init__(self):
        self.generator, self.drawn = torch.Generator().manual_seed(0), 0

    def __call__(self, step):
        self.drawn += 1
        shift = self.drawn + random.random() + np.random.rand()
        return torch.randn(16, 1, generator=self.generator) + shift

    def state_dict(self):
        return {"generator": self.generator.get_state(), "drawn": self.drawn}

    def load_state_dict(self, state):
        self.generator.set_state(state["generator"])
        self.drawn = state["drawn"]


class Replay:
    def __init__(self):
        self.buffer = wb.ReplayBuffer(wb.LazyTensorStorage(40), batch_size=16, seed=0)

    def __call__(self, step):
        self.buffer.extend(TensorDict(x=torch.randn(16, 1) + step, batch_size=[16]))
        return self.buffer.sample()["x"]

    def state_dict(self):
        return {"buffer": self.buffer}

    def load_state_dict(self, state):
        pass


def start(kind=GAN, source=Numbers, seed=0, **options):
    random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)
    return wb.Loop(source(), kind(), **options)


def assert_unbroken(loop, steps=6, source=Numbers):
    loop.train(steps, progress=False)
    whole = start(source=source)
    assert loop.run.metrics == whole.train(steps, progress=False).metrics
    for name in ("maker", "judge"):
        got, wanted = (vars(each.algorithm)[name].state_dict() for each in (loop, whole))
        torch.testing.assert_close(got, wanted, rtol=0, atol=0)


def test_the_algorithm_is_short_and_its_metrics_are_what_update_returned(tmp_path):
    assert len(inspect.getsourcelines(GAN)[0]) < 40
    seen = []
    loop = start(out=tmp_path, callbacks=[lambda run: seen.append(len(run.metrics))])
    run = loop.train(3, progress=False)
    assert (
        seen == [1, 2, 3] and [list(row) for row in run.metrics] == [["step", "judge", "maker"]] * 3
    )
    assert wb.Run.load(tmp_path).metrics == run.metrics and run.diagnose() == []


@pytest.mark.parametrize("source", [Numbers, Replay])
@pytest.mark.parametrize("kind", [GAN, LiveGAN])
def test_a_resumed_run_is_the_unbroken_run(tmp_path, kind, source):
    start(kind, source, out=tmp_path / "new", resume=True).train(3, progress=False)
    resumed = start(kind, source, seed=1, out=tmp_path / "new", resume=True)
    assert len(resumed.run.metrics) == 3
    assert_unbroken(resumed, source=source)


@pytest.mark.parametrize(
    ("where", "source", "kept"),
    [("source", Numbers, 2), ("source", Replay, 3), ("update", Numbers, 3)],
)
def test_an_interrupt_keeps_the_last_whole_step(tmp_path, where, source, kept):
    class Pressing(source):
        def __call__(self, step):
            batch = super().__call__(step)
            if where == "source" and step == 3:
                signal.raise_signal(signal.SIGINT)
            return batch

    def press(*_):
        if where == "update" and len(loop.run.metrics) == 2:
            signal.raise_signal(signal.SIGINT)

    loop = start(source=Pressing, out=tmp_path)
    loop.algorithm.learn.register_step_post_hook(press)
    with pytest.raises(KeyboardInterrupt):
        loop.train(6, progress=False)
    resumed = start(source=source, seed=1, out=tmp_path, resume=True)
    assert len(resumed.run.metrics) == kept
    assert_unbroken(resumed, source=source)


def test_an_error_between_the_two_optimisers_is_never_saved_as_a_step(tmp_path):
    loop = start(out=tmp_path, checkpoint_every=2)
    loop.algorithm.make.register_step_pre_hook(lambda *_: 1 / (len(loop.run.metrics) < 3) and None)
    with pytest.raises(ZeroDivisionError):
        loop.train(6, progress=False)
    with pytest.raises(RuntimeError, match="cut off in mid-update"):
        loop.step()
    resumed = start(seed=1, out=tmp_path, resume=True)
    assert len(resumed.run.metrics) == 2
    assert_unbroken(resumed)


class Holder:
    def __init__(self, state):
        self.state = state

    def update(self, batch):
        return {}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


@pytest.mark.parametrize("with_tensors", [False, True])
def test_any_plain_values_and_tensors_come_back_as_they_were(tmp_path, with_tensors):
    plain = {
        "a/b": (1, [2.5, None]),
        3: {"best": -float("inf"), "big": 2**100},
        "s": {"x"},
        "": b"\0",
    }
    shared = torch.arange(6.0).view(2, 3)
    tensors = [shared, shared, shared.T, torch.tensor(True), torch.zeros(0, 2), shared.bfloat16()]
    tensors = tensors * with_tensors
    state = {"plain": plain, "tensors": tensors, "array": np.arange(3)}
    wb.Loop(lambda step: None, Holder(state), tmp_path).train(1, progress=False)
    got = wb.Loop(lambda step: None, Holder({}), tmp_path, resume=True).algorithm.state
    assert got["plain"] == plain and got["array"].tolist() == [0, 1, 2]
    torch.testing.assert_close(got["tensors"], tensors, rtol=0, atol=0)


def test_what_cannot_be_saved_or_logged_is_named(tmp_path):
    with pytest.raises(TypeError, match=r"'algorithm/rule'.*function cannot be saved"):
        wb.Loop(lambda step: None, Holder({"rule": lambda: 0}), tmp_path)
    with pytest.raises(TypeError, match="update, state_dict and load_state_dict"):
        wb.Loop(Holder({}), lambda step: None)
    wrong = Holder({})
    wrong.update = lambda batch: {"loss": torch.zeros(2)}
    with pytest.raises(TypeError, match="dict of single numbers"):
        wb.Loop(lambda step: None, wrong).step()


def test_evaluating_draws_no_number_from_the_run_and_is_shown_with_the_metrics(tmp_path):
    loop = start(out=tmp_path, evaluate=lambda: {"distance": torch.rand(()).item()}, eval_every=3)
    run = loop.train(6, progress=False)
    assert [row["maker"] for row in run.metrics] == [
        row["maker"] for row in start().train(6, progress=False).metrics
    ]
    assert [row["step"] for row in run.metrics if "distance" in row] == [3, 6]
    assert json.loads((tmp_path / "summary.json").read_text())["after"] == {
        "distance": run.metrics[-1]["distance"]
    }
    from workbench.views.run import metrics_figure

    dashboard = wb.Dashboard()
    dashboard(run)
    assert "distance after" in dashboard._repr_html_() and "before" in repr(run)
    titles = [axes.get_title("left") for axes in metrics_figure(run).axes]
    assert titles == ["judge", "maker", "distance"]
    assert "distance after" in wb.compare([run], "judge", display=False).rows[0]


def test_a_resumed_run_must_have_the_recorded_settings(tmp_path):
    start(out=tmp_path, config={"noise": 2}).train(1, progress=False)
    with pytest.raises(ValueError, match="noise=2, not 3"):
        start(out=tmp_path, resume=True, config={"noise": 3})


@pytest.mark.parametrize("change", [{"model": "big"}, {"lr": 3}])
def test_no_key_of_ones_own_config_is_exempt(tmp_path, change):
    start(out=tmp_path, config={"model": "small"}).train(1, progress=False)
    with pytest.raises(ValueError, match=r"model=small, not big|lr=None, not 3"):
        start(out=tmp_path, resume=True, config={"model": "small"} | change)
    with pytest.raises(ValueError, match="Rename that key"):
        start(config={"format": "chat"})


def test_a_callback_draws_no_number_from_the_run():
    assert_unbroken(start(callbacks=[lambda run: (torch.rand(1), random.random())]))


def test_a_callback_draws_new_numbers_at_each_step_and_the_same_after_a_resume(tmp_path):
    def draws(out, *totals):
        def draw(run):
            seen.append((torch.rand(()).item(), random.random(), np.random.rand()))

        seen = []
        for seed, steps in enumerate(totals):  # This algorithm draws no numbers itself.
            torch.manual_seed(seed)
            wb.Loop(int, Temperature(), out, True, 2, [draw]).train(steps, progress=False)
        return seen

    whole = draws(tmp_path / "whole", 4)
    assert [len(set(kind)) for kind in zip(*whole, strict=True)] == [4, 4, 4]
    assert draws(tmp_path / "broken", 2, 4) == whole


class Temperature:
    """A weight that is a plain tensor, and an algorithm that knows when it is whole."""

    in_mid_update, shape = False, ()

    def __init__(self):
        self.weight = torch.zeros(1, 1, requires_grad=True)
        self.optimizer = torch.optim.SGD([self.weight], 0.25)

    def update(self, batch):
        self.optimizer.zero_grad()
        (torch.ones(1, 1) @ self.weight - 1).square().sum().backward()
        self.optimizer.step()
        return {"loss": torch.full(self.shape, 1 - self.weight.item())}

    def state_dict(self):
        return {"weight": self.weight, "optimizer": self.optimizer}

    def load_state_dict(self, state):
        assert state["weight"] is self.weight


@pytest.mark.parametrize(
    "mode", [nullcontext, torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_a_plain_tensor_learns_in_any_mode_and_after_a_resume(tmp_path, mode):
    for steps in (2, 4.0):
        loop = wb.Loop(int, Temperature(), tmp_path, resume=True)
        with mode():
            loop.train(steps, progress=False)
    assert [row["loss"] for row in loop.run.metrics] == [1 / 2, 1 / 4, 1 / 8, 1 / 16]


def test_an_update_whose_metrics_are_refused_is_kept_as_its_own_step(tmp_path):
    loop = wb.Loop(int, Temperature(), tmp_path, checkpoint_every=2)
    loop.callbacks = [lambda run: len(run.metrics) == 3 and setattr(loop.algorithm, "shape", [2])]
    with pytest.raises(TypeError, match="update must return"):
        loop.train(5, progress=False)
    assert loop.run.checkpoint_steps == [4] and loop.run.metrics[3] == {"step": 4}
    resumed = wb.Loop(int, Temperature(), tmp_path, resume=True)
    assert resumed.train(5, progress=False).metrics[4]["loss"] == 1 / 32


def test_steps_may_be_worked_out_by_a_division(tmp_path):
    loop = wb.Loop(int, Temperature(), tmp_path)
    assert repr(loop.train(4 / 2, progress=False).config["steps"]) == "2"
    assert len(loop.train(5 / 2, progress=False).metrics) == loop.run.config["steps"] == 3
    with pytest.raises(ValueError, match="at least 3, not 2"):
        loop.train(4 / 2)
    with pytest.raises(TypeError, match="whole number, not nan"):
        loop.train(float("nan"))


def test_a_config_may_hold_numpy_numbers_and_paths(tmp_path):
    config = {"size": np.int64(8), "range": (np.float32(0.5), float("nan")), "data": tmp_path}
    for steps in (1, 2):
        wb.Loop(int, Temperature(), tmp_path, resume=True, config=config).train(steps, False)
    saved = wb.Run.load(tmp_path).config
    assert [saved[key] for key in config] == [8, [0.5, None], str(tmp_path)]


def test_an_optimiser_keeps_the_kernels_of_its_device(tmp_path):
    def loop(**kernels):
        algorithm = Temperature()
        algorithm.optimizer = torch.optim.SGD([algorithm.weight], 0.25, **kernels)
        return wb.Loop(int, algorithm, tmp_path, resume=True)

    loop(fused=True).train(1, progress=False)
    assert loop(fused=False).algorithm.optimizer.param_groups[0]["fused"] is False


def test_a_generator_from_another_kind_of_device_is_seeded_anew(tmp_path, caplog):
    like_cudas = torch.arange(16, dtype=torch.uint8)
    wb.Loop(int, Holder({"generator": like_cudas}), tmp_path).train(1, progress=False)
    wb.Loop(int, Holder({"generator": (own := torch.Generator().manual_seed(0))}), tmp_path, True)
    assert own.initial_seed() != 0 and "another kind of device" in caplog.text


def test_figures_are_checked_and_replace_no_metric(tmp_path):
    def evaluate():
        return {"loss": np.float32(9), "each": torch.ones(2), "note": "fine"}

    wb.Loop(int, Temperature(), tmp_path, evaluate=evaluate, eval_every=1).train(1, progress=False)
    run = wb.Run.load(tmp_path)
    assert run.metrics == [{"step": 1, "loss": 0.5, "eval/loss": 9}]
    assert run.summary["after"] == {"loss": 9, "each": [1, 1], "note": "fine"}
    with pytest.raises(TypeError, match="evaluate must return a dict"):
        wb.Loop(int, Temperature(), evaluate=lambda: 0.5).train(1, progress=False)
    run = wb.Loop(int, Temperature(), evaluate=lambda: {"gap": None}).train(1, progress=False)
    assert repr(run) == "Run(1 steps, before None, after None)"


def test_compare_plots_what_a_run_of_ones_own_has():
    run = wb.Loop(int, Temperature(), evaluate=lambda: {"gap": 1}).train(2, progress=False)
    figure = wb.compare([run], display=False).figure
    assert [axes.get_title("left") for axes in figure.axes] == ["loss", "gap"]


def test_containers_keep_their_kinds_and_a_new_module_is_refused(tmp_path):
    def state(n):
        pair = namedtuple("Pair", "x y")(n, 2)
        return {"counts": Counter(a=n), "sums": defaultdict(int, b=n), "pair": pair}

    wb.Loop(int, Holder(state(3)), tmp_path).train(1, progress=False)
    got = wb.Loop(int, Holder(state(1)), tmp_path, resume=True).algorithm.state
    assert (got["counts"].total(), got["sums"]["b"], got["sums"]["c"], got["pair"].x) == (
        3,
        3,
        0,
        3,
    )
    with pytest.raises(ValueError, match="has no 'critic'"):
        wb.Loop(int, Holder(state(1) | {"critic": nn.Linear(1, 1)}), tmp_path, resume=True)
    with pytest.raises(TypeError, match="keys that read alike"):
        wb.Loop(int, Holder({1: torch.ones(1), "1": torch.zeros(1)}), tmp_path / "other")


def test_a_batch_that_cannot_be_kept_is_refused_before_the_update():
    loop = wb.Loop(int, Temperature(), keep_batches=True)
    with pytest.raises(TypeError, match="keep_batches needs a flat TensorDict"):
        loop.step()
    assert loop.algorithm.weight == 0


class Naive:
    """A generator and weight receiver with no base class: one row and one token at a time."""

    def __init__(self):
        self.model = tiny_policy().model

    @torch.no_grad()
    def sample(self, prompts, max_new_tokens, sampling):
        samples = []
        for ids, limit in zip(prompts, max_new_tokens, strict=True):
            start, scores = len(ids), []
            while len(scores) < limit and not (scores and ids[-1] == 1):
                logits = self.model(ids[None]).logits[0, -1] / (sampling.temperature or 1)
                token = logits.argmax()[None]
                if sampling.temperature:
                    token = logits.softmax(-1).multinomial(1, generator=sampling.generator)
                ids = torch.cat([ids, token])
                scores.append(logits.log_softmax(-1)[token])
            reason = "stop" if ids[-1] == 1 else "length"
            samples.append(wb.Sample(ids[start:], torch.cat(scores), reason))
        return samples

    def load_weights(self, bucket):
        self.model.load_state_dict(dict(bucket), strict=False)

    def finish_sync(self, expected, version):
        return 0.0


@pytest.mark.filterwarnings("ignore:The reward is not just")
def test_a_generator_of_ones_own_trains_a_policy_and_resumes(tmp_path):
    def trainer(**options):
        policy, env = tiny_policy(max_new_tokens=2), make_env(group_size=8, prompts_per_batch=2)
        own = dict(sampler=Naive(), eval_prompts=["held out"], warmup=0, lr=2e-2)
        return make_trainer(policy=policy, env=env, **own | options)

    whole = trainer()
    rewards = [row["reward"] for row in whole.train(12, progress=False).metrics]
    assert sum(rewards[-3:]) / 3 > sum(rewards[:3]) / 3 + 0.15
    assert max(row["logprob_gap"] for row in whole.run.metrics) < 1e-4
    assert torch.equal(weights(whole.sampler), weights(whole.policy))
    trainer(out=tmp_path).train(1, progress=False)
    resumed = trainer(out=tmp_path, resume=True).train(2, progress=False)
    assert untimed(resumed) == untimed(whole.run)[:2]
