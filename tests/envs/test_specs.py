import math

import pytest
import torch

import workbench as wb
from tests.envs.helpers import Counter, constant

SPECS = [
    wb.Unbounded((2, 3)),
    wb.Unbounded((), torch.int32),
    wb.Bounded([-1, 0, -math.inf, -math.inf], [1, math.inf, -5, math.inf]),
    wb.Bounded(-3e38, 3e38, 2),
    wb.Bounded(0, 255, 4, torch.uint8),
    wb.Categorical(3, 2),
    wb.Categorical(2, 1, torch.bool),
    wb.NonTensor(str),
    wb.NonTensor(list, example=[1]),
    wb.Composite({("a", "b"): wb.Categorical(2)}, text=wb.NonTensor(str)),
]


@pytest.mark.parametrize("spec", SPECS, ids=repr)
@pytest.mark.parametrize("size", [(), (50,), (2, 3)])
def test_samples_are_in_their_spec(spec, size):
    assert list(spec.problems(spec.rand(size, torch.Generator().manual_seed(0)), size)) == []


def test_whole_numbers_cover_both_bounds():
    drawn = wb.Bounded(-1, 1, (), torch.int64).rand([200], torch.Generator().manual_seed(0))
    assert drawn.unique().tolist() == [-1, 0, 1]


@pytest.mark.parametrize(
    ("spec", "value"),
    [
        (wb.Bounded(0, 1), torch.tensor(math.nan)),
        (wb.Unbounded(), torch.tensor(math.inf)),
        (wb.Categorical(2), torch.tensor(2)),
        (wb.Categorical(2), 1),
        (wb.NonTensor(str), 3),
        (wb.Composite(), torch.ones(1)),
    ],
)
def test_other_values_are_not(spec, value):
    assert not spec.is_in(value)


def test_the_check_says_exactly_where():
    class Wrong(Counter):
        observation_spec = wb.Composite(
            {("arm", "angle"): wb.Unbounded(2), "absent": wb.Unbounded()},
            observation=wb.Unbounded(1),
        )

        def _reset(self, td):
            angle = torch.zeros(3, dtype=torch.float64)
            return super()._reset(td).update({"arm": {"angle": angle}, "extra": torch.ones(1)})

    with pytest.raises(ValueError) as caught:
        wb.check_env_specs(Wrong())
    for line in [
        "reset: ('arm', 'angle') has dtype torch.float64, but the spec says torch.float32",
        "reset: ('arm', 'angle') has shape [3], but the spec says [2]",
        "reset: 'absent' is in the spec, but missing",
        "reset: 'extra' is there, but has no spec",
        "step 1: 'arm' is in the spec, but missing",
    ]:
        assert f"- {line}" in str(caught.value)


def test_the_check_finds_late_values_and_bad_actions():
    env = Counter([2, 9])
    env.observation_spec = wb.Composite(observation=wb.Bounded(0, 3, 1))
    with pytest.raises(ValueError, match=r"step 4: 'observation' is 4.0 at index \[1, 0\]"):
        wb.check_env_specs(env)
    with pytest.raises(ValueError, match=r"step 1: 'action' is 5\.0"):
        wb.check_env_specs(Counter(), policy=constant(5))


def test_bad_specs_are_refused():
    for call in (lambda: wb.Bounded(1, 0), lambda: wb.Categorical(0), lambda: wb.Composite(a=3)):
        with pytest.raises((ValueError, TypeError)):
            call()
