import json
from pathlib import Path

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule

import workbench as wb
from tests.envs.helpers import Counter, Rows, constant, flat


class AddTen(wb.Transform):
    in_keys = out_keys = ("observation",)

    def forward(self, td):
        td["observation"] += 10


class Noise(wb.Transform):
    in_keys = out_keys = ("observation",)

    def forward(self, td):
        td["observation"] += torch.rand(1, generator=self.generator)


def affine(a, b, key="observation"):
    return wb.FunctionTransform(lambda x: a * x + b, key, inverse=lambda y: (y - b) / a)


def state(value):
    return TensorDict(observation=torch.tensor([float(value)]))


def test_a_state_given_to_reset_goes_through_the_inverse():
    env, given = wb.TransformedEnv(Counter(), affine(2, 1), wb.ActionScaling(0, 10)), state(7)
    assert env.reset(given)["observation"] == 7
    assert env.base_env.given["observation"] == 3 and given["observation"] == 7


def test_inverses_run_last_to_first():
    env = wb.TransformedEnv(Counter(), wb.Compose(affine(2, 0), wb.Compose(affine(1, 3))))
    assert env.reset(state(11))["observation"] == 11 and env.base_env.count == 4


def test_the_record_keeps_the_outer_action():
    class Double(wb.Transform):
        inverse_keys = ("action",)

        def inverse(self, td):
            td["action"] *= 2

    out = Counter().append_transform(Double()).rollout(1, constant(0.25))
    assert (out["action"].item(), out["next", "reward"].item()) == (0.25, 0.5)


def test_the_first_observation_is_transformed_too():
    out = Counter().append_transform(AddTen()).rollout(2)
    assert flat(out["observation"]) == [10, 11] and flat(out["next", "observation"]) == [11, 12]


def test_an_env_with_its_state_in_the_tensordict_gets_its_own_values_back():
    out = Rows([3, 1]).append_transform(AddTen()).rollout()
    assert flat(out["next", "observation"]) == [[11, 12, 13], [11, 11, 11]]


def test_a_transform_that_a_reset_would_skip_is_refused():
    mixed = wb.FunctionTransform(torch.add, ["observation", "reward"], "observation")
    with pytest.raises(wb.TransformError, match="first 'observation' would skip it"):
        Counter().append_transform(mixed).reset()


def test_a_partial_reset_leaves_the_other_rows_history():
    env = wb.TransformedEnv(Counter([9, 9]), wb.StepCounter(), wb.RewardSum(), wb.CatFrames(2))
    td = env.advance(env.rollout(2, constant(1))[:, -1])
    td = env.reset(TensorDict({"_reset": torch.tensor([True, False])}, [2]))
    td = wb.step_mdp(env.rollout(3, constant(1), start=td)[:, -1])
    assert flat(td["step_count"]) == [3, 5]
    td["observation"][0] = 0
    td = env.reset(td.set("_reset", torch.tensor([[True], [False]])))
    assert flat(td["step_count"]) == flat(td["episode_reward"]) == [0, 5]
    assert td["observation"].tolist() == [[0, 0], [4, 5]]
    assert env.step(constant(1)(td))["next", "observation"].tolist() == [[0, 1], [5, 6]]


def test_ending_an_episode_with_one_flag_sets_the_others():
    stop = wb.FunctionTransform(lambda x: x >= 2, "observation", "done")
    out = Counter().append_transform(stop).rollout()["next"]
    assert flat(out["terminated"]) == [False, True] and not out["truncated"].any()


def test_appending_changes_the_env_and_wrapping_does_not():
    env = Counter().append_transform(AddTen())
    wrapped = wb.TransformedEnv(env, AddTen())
    assert (env.reset()["observation"], wrapped.reset()["observation"]) == (10, 20)
    assert env.append_transform(AddTen()) is env and env.reset()["observation"] == 20
    assert env.end == 1000
    with pytest.raises(AttributeError, match="nothing"):
        env.nothing  # noqa: B018


def noisy():
    return wb.TransformedEnv(Counter(3), Noise(), wb.ObservationNorm(), wb.CatFrames(2))


def test_a_saved_state_goes_on_exactly():
    env, resumed = noisy(), noisy()
    env.rollout()
    resumed.load_state_dict(json.loads(json.dumps(env.state_dict())))
    assert (env.rollout(5, None, False) == resumed.rollout(5, None, False)).all()
    with pytest.raises(ValueError, match=r"saved with the transforms \['Noise'"):
        wb.TransformedEnv(Counter(), AddTen()).load_state_dict(env.state_dict())
    with pytest.raises(ValueError, match="version is 2"):
        env.load_state_dict(env.state_dict() | {"version": 2})


def test_a_state_of_version_1_loads():
    env = wb.TransformedEnv(Counter(), wb.ObservationNorm())
    env.load_state_dict(json.loads((Path(__file__).parents[1] / "data/state-v1.json").read_text()))
    seen = torch.tensor([0.0, 1, 2, 0])  # Three before it was saved, and this one.
    expected = -seen.mean() / seen.std(correction=0)
    assert env.reset()["observation"].item() == pytest.approx(expected.item())


def test_each_random_transform_has_its_own_stream():
    def draws(seed):
        env = wb.TransformedEnv(Counter(), Noise(), Noise())
        env.set_seed(seed)
        return [torch.rand(1, generator=t.generator).item() for t in env.transforms]

    assert draws(0) == draws(0) and len({*draws(0), *draws(1)}) == 4


def test_a_transform_applies_to_stored_steps():
    steps = Counter().rollout(2, constant(1))
    out = wb.Compose(AddTen(), wb.RewardScaling(scale=3))(steps)
    assert flat(out["observation"]) == [10, 11] and flat(out["next", "observation"]) == [11, 12]
    assert flat(out["next", "reward"]) == [3, 3] and flat(steps["observation"]) == [0, 1]
    with pytest.raises(TypeError, match="live episodes"):
        wb.StepCounter()(steps)


def test_envs_that_are_given_one_transform_keep_their_frames_and_bounds_apart():
    shared, wide = wb.Compose(wb.CatFrames(2), wb.ActionScaling()), Counter(9)
    wide.action_spec = wb.Bounded(-5, 5, 1)
    makers = [lambda: Counter(2).append_transform(shared), lambda: wb.TransformedEnv(wide, shared)]
    out = wb.SerialEnv(2, makers).rollout(3, constant(1), False)["next"]
    assert out["observation"].tolist() == [[[0, 1], [1, 2], [0, 1]], [[0, 1], [1, 2], [2, 3]]]
    assert flat(out["reward"]) == [[1] * 3, [5] * 3]


@pytest.mark.parametrize("key", ["step_count", "episode_reward"])
def test_what_a_transform_carries_may_only_be_changed_with_an_inverse(key):
    env = wb.TransformedEnv(Counter(), wb.StepCounter(5), wb.StepCounter(3), wb.RewardSum())
    for one_way in (wb.FunctionTransform(lambda x: x * 8, key), wb.ObservationNorm(key=key)):
        with pytest.raises(ValueError, match=f"overwrites '{key}' and has no exact inverse"):
            env.append_transform(one_way)
    out = env.append_transform(affine(8, 0, key)).rollout(9, constant(1))
    assert flat(out["next", key]) == [8, 16, 24]


def test_a_transform_may_hand_its_view_to_a_module():
    class Features(wb.Transform):
        in_keys, out_keys = ["observation"], ["features"]

        def forward(self, td):
            return TensorDictModule(torch.neg, self.in_keys, self.out_keys)(td.to_tensordict())

    assert flat(Counter().append_transform(Features()).rollout(2)["next", "features"]) == [-1, -2]


def test_slips_in_a_transforms_definition_are_named():
    class Misspelt(wb.Transform):
        in_keys = out_keys = ("observation",)

        def _call(self, td):
            td["observation"] += 1

    class TwoKeys(AddTen):
        in_keys = ("observation", "reward")

    with pytest.raises(TypeError, match="Misspelt has out_keys, but no forward"):
        Counter().append_transform(Misspelt())
    with pytest.raises(wb.TransformError, match="put several keys in a list"):
        Counter().append_transform(TwoKeys()).rollout(1)
