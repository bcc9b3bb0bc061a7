import itertools

import pytest
import torch
from torch.testing import assert_close

import workbench as wb
from workbench.objectives import returns


@pytest.fixture(params=["native", "torch"])
def either_scan(request, monkeypatch):
    """Also runs a test on the path that GPU tensors take."""
    if request.param == "torch":
        monkeypatch.setattr(torch.Tensor, "is_cpu", False)
        monkeypatch.setattr(returns, "native", None)


def steps(*shape, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    reward, value, next_value = torch.randn(3, *shape, 1, generator=generator, dtype=dtype)
    done, really, gamma = torch.rand(3, *shape, 1, generator=generator, dtype=dtype)
    done = done < 0.05
    data = dict(reward=reward, next_value=next_value, done=done, terminated=done & (really < 0.5))
    return data, value, 0.8 + 0.2 * gamma


def plain_loop(data, value, gamma, lmbda):
    """The advantage and the TD(lambda) return, one number at a time."""
    gamma = torch.as_tensor(gamma, dtype=torch.float64).expand_as(value)
    advantages, lambda_returns = torch.zeros_like(value), torch.zeros_like(value)
    for row in itertools.product(*map(range, value.shape[:-2])):
        columns = (t[row].flatten().tolist() for t in (*data.values(), value, gamma))
        advantage, later = 0.0, None
        for t, (r, nv, done, terminated, v, g) in reversed(
            [*enumerate(zip(*columns, strict=True))]
        ):
            nv = 0.0 if terminated else nv
            advantage = r + g * nv - v + (0.0 if done else g * lmbda * advantage)
            later = r + g * (nv if done or later is None else (1 - lmbda) * nv + lmbda * later)
            advantages[(*row, t)], lambda_returns[(*row, t)] = advantage, later
    return advantages, lambda_returns


def close(a, b, tolerance=1e-5):
    assert_close(a, b, atol=tolerance, rtol=0)


@pytest.mark.parametrize("shape", [(1,), (7,), (5, 1), (9, 300), (2, 3, 129), (4, 128)])
@pytest.mark.parametrize("per_step", [False, True])
def test_estimators_equal_a_plain_loop(either_scan, shape, per_step):
    data, value, gamma = steps(*shape)
    gamma = gamma if per_step else 0.99
    advantage, lambda_return = plain_loop(data, value, gamma, 0.9)
    close(wb.gae(**data, value=value, gamma=gamma, lmbda=0.9), (advantage, advantage + value))
    close(wb.td_lambda_return(**data, gamma=gamma, lmbda=0.9), lambda_return)
    close(wb.td1_return(**data, gamma=gamma), plain_loop(data, value, gamma, 1.0)[1])
    one_step = plain_loop(data, value, gamma, 0.0)[1]
    close(wb.td_lambda_return(**data, gamma=gamma, lmbda=0), one_step)
    del data["done"]
    close(wb.td0_return(**data, gamma=gamma), one_step)


@pytest.mark.parametrize("per_step", [False, True])
def test_estimators_equal_torchrl(per_step):
    peer = pytest.importorskip("torchrl.objectives.value.functional")
    data, value, gamma = steps(32, 512)
    gamma = gamma if per_step else 0.99
    reward, next_value, done, terminated = data.values()
    rest = (next_value, reward, done, terminated)
    their_gae = (
        peer.vec_generalized_advantage_estimate if per_step else peer.generalized_advantage_estimate
    )
    close(wb.gae(**data, value=value, gamma=gamma), their_gae(gamma, 0.95, value, *rest))
    close(wb.td1_return(**data, gamma=gamma), peer.td1_return_estimate(gamma, *rest))
    close(
        wb.td_lambda_return(**data, gamma=gamma), peer.td_lambda_return_estimate(gamma, 0.95, *rest)
    )
    close(
        wb.td0_return(reward=reward, next_value=next_value, terminated=terminated, gamma=gamma),
        peer.td0_return_estimate(gamma, next_value, reward, terminated),
    )


@pytest.mark.parametrize(("terminated", "expected"), [(False, 10.0), (True, 1.0)])
def test_a_time_limit_keeps_the_final_value(either_scan, terminated, expected):
    advantage, _ = wb.gae(
        reward=torch.ones(2, 1),
        value=torch.tensor([[0.0], [100.0]]),
        next_value=torch.tensor([[10.0], [100.0]]),
        done=torch.tensor([[True], [False]]),
        terminated=torch.tensor([[terminated], [False]]),
        gamma=0.9,
    )
    assert advantage[0].item() == pytest.approx(expected)


def test_nan_stays_in_its_episode_and_is_ignored_after_termination(either_scan):
    ends = torch.tensor([[False], [True], [False], [False]])
    result = wb.td1_return(
        reward=torch.tensor([[1], [2], [3], [torch.nan]]),
        next_value=torch.tensor([[0], [torch.nan], [0], [0]]),
        done=ends,
        terminated=ends,
        gamma=0.5,
    )
    assert result[:2].flatten().tolist() == [2, 2]
    assert result[2:].isnan().all()


# The C++ scan works in blocks of 6 rows and 264 steps.
@pytest.mark.parametrize("shape", [(3, 40), (6, 264), (7, 265), (13, 529)])
def test_float64_keeps_its_precision(either_scan, shape):
    data, value, gamma = steps(*shape, dtype=torch.float64)
    advantage, _ = wb.gae(**data, value=value, gamma=gamma)
    close(advantage, plain_loop(data, value, gamma, 0.95)[0], 1e-12)


def test_half_precision_is_summed_in_a_wider_type(either_scan):
    ones, never = torch.ones(1024, 1, dtype=torch.bfloat16), torch.zeros(1024, 1, dtype=torch.bool)
    total = wb.td1_return(reward=ones, next_value=0 * ones, done=never, terminated=never, gamma=1)
    assert (total.dtype, total[0].item()) == (torch.bfloat16, 1024)


def test_td0_does_not_round_the_discount_away_and_keeps_its_inputs_type():
    reward, terminated = torch.zeros(1), torch.tensor([False])
    data = dict(next_value=torch.tensor([101], dtype=torch.bfloat16), terminated=terminated)
    close(wb.td0_return(**data, reward=reward, gamma=0.997), torch.tensor([100.697]))
    gamma = torch.ones(1, dtype=torch.float64)
    assert wb.td0_return(**data, reward=reward.bfloat16(), gamma=gamma).dtype == torch.bfloat16


def test_strided_inputs_integer_rewards_and_gradients(either_scan):
    data, value, _ = steps(6, 6)
    data = {key: tensor.transpose(0, 1) for key, tensor in data.items()}
    data["reward"] = data["reward"].round().long()
    for gamma in (torch.tensor(0.9), torch.linspace(0.5, 1, 6)[:, None]):
        advantage, target = wb.gae(**data, value=value.clone().requires_grad_(), gamma=gamma)
        close(advantage, plain_loop(data, value, gamma, 0.95)[0])
        assert not advantage.requires_grad and not target.requires_grad


@pytest.mark.parametrize("shape", [(0, 5), (5, 0)])
def test_empty_input_gives_empty_output(either_scan, shape):
    data, value, _ = steps(*shape)
    assert wb.gae(**data, value=value)[0].shape == (*shape, 1)


def test_gae_traces_without_a_graph_break():
    data, value, _ = steps(2, 9)
    compiled = torch.compile(returns.gae, fullgraph=True, backend="eager")
    close(compiled(**data, value=value), wb.gae(**data, value=value))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"value": torch.zeros(2, 5)}, ValueError, r"value is \[2, 5\]"),
        ({"done": torch.zeros(2, 5, 1)}, TypeError, "done must be bool"),
        ({"reward": [1.0]}, TypeError, "reward must be a tensor"),
        ({"gamma": 1.5}, ValueError, "gamma must be a number from 0 to 1, not 1.5"),
        ({"gamma": torch.full((2, 5, 1), torch.nan)}, ValueError, "not nan"),
        ({"gamma": torch.ones(5)}, ValueError, r"gamma is \[5\]"),
        ({"lmbda": -0.1}, ValueError, "lmbda must be a number from 0 to 1"),
        ({"lmbda": torch.ones(2, 5, 1)}, ValueError, "lmbda must be a number"),
        ({"gamma": torch.ones(2, 5, 1).numpy()}, ValueError, "gamma must be a number"),
    ],
)
def test_bad_input_is_named(change, error, message):
    data, value, _ = steps(2, 5)
    with pytest.raises(error, match=message):
        wb.gae(**{**data, "value": value, **change})


def test_a_missing_last_dimension_is_not_taken_for_time():
    data, _, _ = steps(2, 5)
    with pytest.raises(ValueError, match="unsqueeze"):
        wb.td1_return(**{key: tensor.squeeze(-1) for key, tensor in data.items()})
