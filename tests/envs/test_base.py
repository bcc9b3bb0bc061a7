from contextlib import contextmanager

import pytest
import torch
from tensordict import NonTensorData, TensorDict

import workbench as wb
from tests.envs.helpers import Counter, Rows, Words, constant, flat
from workbench.envs.records import objects


def test_a_rollout_records_each_step_of_an_env_that_updates_in_place():
    out = Counter(3).rollout(policy=constant(0.5))
    assert flat(out["observation"]) == [0, 1, 2]
    assert flat(out["next", "observation"]) == [1, 2, 3]
    assert flat(out["next", "reward"]) == [0.5] * 3
    assert flat(out["next", "terminated"]) == [False, False, True]
    assert not out["next", "truncated"].any() and not out["done"].any()


def test_rows_reset_as_they_end_and_no_step_crosses_a_reset():
    out = Counter([2, 3]).rollout(5, break_when_any_done=False)
    assert flat(out["observation"]) == [[0, 1, 0, 1, 0], [0, 1, 2, 0, 1]]
    assert flat(out["next", "observation"]) == [[1, 2, 1, 2, 1], [1, 2, 3, 1, 2]]
    assert Counter([2, 3]).rollout(5).shape == (2, 2)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, [False, False, False]),
        ({"done": True}, [True, True, False]),
        ({"truncated": True}, [True, False, True]),
        ({"done": True, "truncated": True}, [True, False, True]),
        ({"terminated": 1, "done": False}, [True, True, False]),
    ],
)
def test_absent_flags_follow_from_the_others(given, expected):
    class Env(Counter):
        def _step(self, td):
            return given

    out = Env().rollout(1)["next"][0]
    assert [out[key].item() for key in ("done", "terminated", "truncated")] == expected
    assert out["reward"].isnan().all()


def test_a_partial_reset_keeps_the_other_rows():
    env = Counter([9, 9])
    env.rollout(3)
    out = env.reset(TensorDict({"_reset": torch.tensor([True, False])}, [2]))
    assert flat(out["observation"]) == [0, 3]
    nobody = env.reset(TensorDict({"_reset": torch.tensor([False, False])}, [2]))
    assert flat(nobody["observation"]) == [0, 3]


def test_a_policy_memory_is_cleared_only_in_rows_that_reset():
    def policy(td):
        td["memory"] = td.get("memory", torch.zeros(2, 1))
        return constant(0)(td).set(("next", "memory"), td["memory"] + 1)

    out = Counter([2, 9]).rollout(4, policy, False)
    assert flat(out["memory"]) == [[0, 1, 0, 1], [0, 1, 2, 3]]


def test_a_rollout_goes_on_from_a_given_state():
    env = Counter()
    start = env.advance(env.rollout(2)[-1])
    assert flat(env.rollout(2, start=start)["observation"]) == [2, 3]
    assert "next" not in start


def test_a_seed_repeats_random_actions_and_leaves_the_global_generator_alone():
    before = torch.get_rng_state()
    a, b, c = (Counter().rollout(5, seed=seed)["action"] for seed in (1, 1, 2))
    assert a.equal(b) and not a.equal(c)
    assert torch.get_rng_state().equal(before)


def test_text_observations_stack_in_time():
    out = Words().rollout(4, lambda td: td.set("action", torch.tensor(1)), False)
    assert out["text"] == ["", "b", "bb", ""]
    assert out["next", "text"] == ["b", "bb", "bbb", "b"]


def test_unlocked_rows_run_to_their_own_ends_and_leave_the_batch():
    seen = []

    def policy(td):
        seen.append(list(td["said"]))
        return TensorDict({"action": torch.zeros(len(td))}, td.batch_size)

    out = Rows([1, 3, 2]).rollout(policy=policy)
    assert seen == [["row 0", "row 1", "row 2"], ["row 1.", "row 2."], ["row 1.."]]
    assert out["valid"].int().tolist() == [[1, 0, 0], [1, 1, 1], [1, 1, 0]]
    assert flat(out["next", "reward"]) == [[1, 0, 0], [1, 1, 1], [1, 1, 0]]
    assert out[:, -1]["next", "said"] == ["row 0.", "row 1...", "row 2.."]
    assert Rows([1, 3]).rollout(2).shape == (2, 2)


def test_the_env_is_bound_first_and_runs_inside_the_policy_session():
    events = []

    class Policy:
        @contextmanager
        def session(self):
            events.append("open")
            yield
            events.append("close")

        def __call__(self, td):
            events.append("act")
            return constant(0)(td)

    class Env(Counter):
        def bind(self, policy):
            events.append("bind")

    wb.TransformedEnv(Env(2)).rollout(policy=Policy())
    assert events == ["bind", "open", "act", "act", "close"]


class Returns(Counter):
    def __init__(self, value):
        super().__init__([5, 5])
        self.value = value

    def _step(self, td):
        return self.value


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: type("Env", (wb.EnvBase,), {"step": None}), "Name it _step"),
        (lambda: Counter().rollout(0), "at least 1, not 0"),
        (lambda: Counter().rollout(2.5), "whole number, not 2.5"),
        (lambda: Counter().rollout(constant(0)), "policy by name"),
        (lambda: Counter().rollout(break_when_any_done=False), "never ends"),
        (lambda: Counter().rollout(1, lambda td: torch.ones(1)), "must return a TensorDict"),
        (lambda: Counter().step(torch.ones(1)), "takes a TensorDict"),
        (lambda: Counter().reset(3), "seed="),
        (lambda: Counter().set_seed(-1), "at least 0"),
        (lambda: Counter([1, 2]).step(TensorDict()), r"batch size \[2\]"),
        (lambda: Counter([1, 2]).reset(TensorDict(_reset=torch.ones(3).bool())), "shape"),
        (lambda: Counter([1, 2]).reset(TensorDict(_reset=torch.tensor([True, False]))), "first"),
        (lambda: Returns(None).rollout(1), "Returns._step must return a TensorDict"),
        (lambda: Returns({"next": {}}).rollout(1), 'under "next"'),
        (lambda: Returns({"x": torch.ones(3)}).rollout(1), r"batch size \[2\]"),
        (lambda: Returns({"reward": torch.ones(2, 3)}).rollout(1), r"'reward' shape \[2, 1\]"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.parametrize(
    "make",
    [
        lambda: Counter([2, 3]),
        lambda: wb.GymEnv("CartPole-v1").append_transform(wb.StepCounter(12)),
        lambda: wb.SerialEnv(2, lambda: wb.GymEnv("CartPole-v1")).append_transform(wb.RewardSum()),
    ],
)
def test_a_rollout_equals_the_loop_by_hand(make):
    env, steps = make(), []
    td = env.reset(seed=0)
    for _ in range(50):
        steps.append(env.step(env.rand_action(td)).clone())
        following = env.advance(td)
        td.zero_()  # What the env gave out is the caller's to change.
        td = following
    assert (torch.stack(steps, -1) == make().rollout(50, None, False, seed=0)).all()


def test_a_subclass_of_a_library_env_is_heard():
    class Generous(wb.GymEnv):
        def _step(self, td):
            return super()._step(td).set("reward", 5.0)

    assert flat(Generous("CartPole-v1").rollout(2)["next", "reward"]) == [5, 5]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("habit", ["tensor", "numpy", "nested", "flag", "output"])
def test_a_policy_that_works_in_place_cannot_rewrite_the_past(habit, mode):
    key = ("in", "group") if habit == "nested" else "count"
    buffer = torch.zeros(1).numpy()

    def policy(td):
        action = td[key] // 4
        if habit in ("tensor", "nested"):
            td[key] *= 10
        elif habit == "numpy":
            td[key].numpy()[:] *= 10
        elif habit == "flag":
            td["done"].fill_(True)
        else:
            buffer[:], action = action.numpy(), torch.from_numpy(buffer)
        return td.set("action", action)

    with mode():
        out = Counter().append_transform(wb.RenameTransform("observation", key)).rollout(6, policy)
    assert flat(out["next"][key]) == [1, 2, 3, 4, 5, 6] and not out["next", "done"].any()
    assert flat(out["action"]) == [0, 0, 0, 0, 1, 1]


def test_a_policy_that_only_later_works_in_place_is_stopped():
    def policy(td):
        if td["observation"] == 7:
            td["observation"] *= 10
        return constant(0)(td)

    with pytest.raises(ValueError, match="changed 'observation' in place"):
        Counter().rollout(9, policy)


@pytest.mark.parametrize("batched", [False, True])
def test_a_list_that_an_env_appends_to_is_recorded_as_it_was(batched):
    class Diary(Words):
        def _reset(self, td):
            self.lines = NonTensorData({"lines": []})
            return {"seen": {"diary": self.lines}}

        def _step(self, td):
            self.lines.data["lines"].append("a")
            return {"seen": {"diary": self.lines}}

    out = wb.SerialEnv(1, Diary).rollout(3)[0] if batched else Diary().rollout(3)
    assert [len(day["lines"]) for day in out["seen", "diary"]] == [0, 1, 2]


def test_text_and_nested_memory_do_not_outlive_their_episode():
    class Nested(Counter):
        def _reset(self, td):
            return super()._reset(td).set(("agent", "seen"), self.count)

    def policy(td):
        found.append((td.get("note", None), td.get(("agent", "memory"), None)))
        td.update({"note": objects(["x", "y"]), ("agent", "memory"): torch.ones(2, 1)})
        return constant(0)(td)

    found = []
    Nested([1, 9]).rollout(2, policy, False)
    assert found[1][0].tolist() == [None, "y"] and flat(found[1][1]) == [0, 1]


class Quick(wb.EnvBase):
    action_spec = wb.Categorical(2)

    def _reset(self, td):
        return TensorDict(observation=torch.zeros(1))

    def step_entries(self, root, size):
        flags = dict.fromkeys(("done", "terminated", "truncated"), torch.tensor([False]))
        return {"observation": root["observation"] + 1, "reward": torch.ones(1), **flags}


def test_a_subclass_of_an_env_that_steps_on_entries_is_called_through_its_own_step():
    class Doubled(Quick):
        def _step(self, td):
            return super()._step(td).select("observation").set("reward", 2.0)

    for env, reward in ((Quick(), 1), (Doubled(), 2)):
        out = env.rollout(3)["next"]
        assert flat(out["observation"]) == [1, 2, 3] and flat(out["reward"]) == [reward] * 3


def test_every_env_has_a_base_env_and_transforms():
    env, counter = Counter(), wb.StepCounter()
    assert env.base_env is env and env.transforms == ()
    outer = env.append_transform(counter)
    assert outer.base_env is env and outer.transforms == (counter,)
    env.base_env = env.transforms = "the user's own attribute"
    assert env.base_env == env.transforms == "the user's own attribute"


def test_rollout_from_goes_on_without_a_reset():
    env = Counter()
    td = env.advance(env.rollout(2)[-1])
    assert flat(env.rollout_from(td, None, 2)["observation"]) == [2, 3] and env.times_reset == 1
