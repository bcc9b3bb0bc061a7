"""Forward and backward of each classic objective, beside TorchRL's with the same weights."""

import os

import pytest
import torch

from tests.objectives.classic.helpers import NAMES, build

pytestmark = [
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.benchmark(max_time=1.0, warmup=True, warmup_iterations=5),
    pytest.mark.parametrize("side", ["workbench", "torchrl"]),
    pytest.mark.parametrize("name", NAMES),
]


@pytest.fixture(autouse=True)
def one_thread():
    """Networks this small gain little from threads, and their timings are steadier without."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def step_of(name, side, wrap):
    loss, batch = build(name, size=128, width=128)
    if side == "torchrl":
        from tests.objectives.classic.peers import peer_of

        loss, batch = peer_of(name, loss, batch)
    weights = [weight for weight in loss.parameters() if weight.requires_grad]
    forward = wrap(loss)

    def step():
        for weight in weights:
            weight.grad = None
        out = forward(batch)
        if side == "workbench":
            total = out["loss"]
        else:
            # TorchRL's CQL also gives a behaviour-cloning loss, as an alternative to loss_actor.
            total = sum(v for k, v in out.items() if k.startswith("loss") and k != "loss_actor_bc")
        total.backward()
        return total

    for _ in range(3):
        assert step().isfinite()
    assert all(weight.grad is not None for weight in weights)
    return step


def test_eager(benchmark, name, side):
    benchmark.group = name
    benchmark(step_of(name, side, lambda loss: loss))


@pytest.mark.skipif(
    os.environ.get("WORKBENCH_BENCH_COMPILE") != "1",
    reason="compiling takes minutes; set WORKBENCH_BENCH_COMPILE=1",
)
def test_compiled(benchmark, name, side):
    benchmark.group = f"{name}, compiled"
    torch.compiler.reset()
    # TorchRL may break its graph; we may not.
    benchmark(step_of(name, side, lambda loss: torch.compile(loss, fullgraph=side == "workbench")))
