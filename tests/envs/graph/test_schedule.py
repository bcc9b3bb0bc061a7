import _thread
import asyncio
import itertools
import math
import random
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest
import torch

import workbench as wb
from tests.envs.helpers import Counter, constant, flat

PATIENCE = 60  # Only a broken graph waits this long.


class Do(wb.Transform):
    """Calls `work(td)` at each step."""

    def __init__(self, work, reads=(), writes=(), **options):
        super().__init__(reads, writes, **options)
        self.work = work

    def step(self, root, td):
        return self.work(td)


def step(*transforms, concurrent=True):
    with wb.TransformedEnv(Counter(), *transforms, concurrent=concurrent) as env:
        return env.rollout(1, constant(1))["next"][0]


def test_keys_and_resources_decide_who_waits():
    model = object()
    graph = wb.TransformedEnv(
        Counter(),
        Do(None, ["a"], [("g", "x")]),
        Do(None, ["a"], [("g", "y")], resources=[model]),
        Do(None, ["g"], ["b"]),
        Do(None, [], ["b"]),
        Do(None, [], ["a"]),
        Do(None, [], ["c"], resources=[model]),
    ).graph
    assert [list(node.after) for node in graph.nodes] == [[], [], [0, 1], [2], [0, 1], [1]]


def test_threads_and_coroutines_overlap():
    barrier = threading.Barrier(4, timeout=PATIENCE)

    def blocking(key):
        return Do(lambda td: {key: barrier.wait()}, writes=[key])

    def awaiting(key):
        async def work(td):
            td[key] = await asyncio.to_thread(barrier.wait)

        return Do(work, writes=[key])

    out = step(blocking("a"), awaiting("b"), blocking("c"), awaiting("d"))
    assert sorted(out[key].item() for key in "abcd") == [0, 1, 2, 3]


def test_a_chain_overlaps_a_slow_neighbour_with_no_fixed_stages():
    reached = threading.Event()
    out = step(
        Do(lambda td: {"slow": reached.wait(PATIENCE)}, writes=["slow"]),
        Do(lambda td: {"a": 1}, writes=["a"]),
        Do(lambda td: reached.set() or {"b": td["a"] + 1}, ["a"], ["b"]),
    )
    assert out["slow"] and out["b"] == 2


class Mix(wb.Transform):
    """Mixes its inputs, in the order in which it sees them, with noise of its own."""

    def __init__(self, reads, writes, kind, shared):
        super().__init__(reads, writes, resources=["tally"] if kind == "shared" else [])
        self.kind, self.shared = kind, shared

    def reset(self, td, rows):
        return self.forward(td)

    def forward(self, td):
        time.sleep(random.random() * 1e-3)
        value = torch.rand(2, 1, generator=self.generator)
        for key in self.in_keys:
            seen = td.get(key, torch.zeros(2, 1))
            for leaf in [seen] if torch.is_tensor(seen) else seen.values():
                value = value * 0.7 + leaf
        if self.kind == "shared":
            value = value + next(self.shared)

        def write():
            for key in self.out_keys:
                if self.kind == "remove":
                    del td[key]
                elif self.kind == "in place" and key in self.in_keys and key in td:
                    td[key].add_(value)
                else:
                    td[key] = value

        async def later():
            await asyncio.sleep(0)
            write()

        return later() if self.kind == "async" else write()


@pytest.mark.parametrize("seed", range(30))
def test_random_graphs_give_the_same_result_concurrently_as_in_turn(seed):
    def run(concurrent):
        rng, shared = random.Random(seed), itertools.count()
        keys = ["a", "b", "c", "d", "observation", ("g", "x"), ("g", "y"), ("g", "z")]
        kinds = ["plain", "plain", "async", "shared", "in place", "remove"]
        transforms = [
            Mix(
                rng.sample([*keys, "g"], rng.randint(0, 2)),
                rng.sample(keys, rng.randint(1, 2)),
                rng.choice(kinds),
                shared,
            )
            for _ in range(rng.randint(2, 10))
        ]
        with wb.TransformedEnv(Counter([2, 3]), *transforms, concurrent=concurrent) as env:
            return env.rollout(4, None, False, seed=seed)

    in_turn, together = run(False), run(True)
    assert list(in_turn.keys(True, True)) == list(together.keys(True, True))
    for key in in_turn.keys(True, True):
        torch.testing.assert_close(together[key], in_turn[key], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("concurrent", [False, True])
@pytest.mark.parametrize(
    ("work", "message"),
    [
        (lambda td: td["reward"], "read 'reward', which is not in its in_keys"),
        (lambda td: td.get("reward", None), "read 'reward'"),
        (lambda td: "reward" in td, "read 'reward'"),
        (lambda td: td["g", "y"], r"read \('g', 'y'\)"),
        (lambda td: td.set("other", 1), "wrote 'other', which is not in its out_keys"),
        (lambda td: {"observation": 1}, "wrote 'observation'"),
        (lambda td: td.pop("observation"), "wrote 'observation'"),
        (lambda td: td["observation"].add_(1) is None or None, "changed 'observation' in place"),
        (lambda td: td.to_tensordict().add_(1) is None or None, "changed 'observation' in place"),
        (lambda td: td["g", "x"], r"\('g', 'x'\) is not there"),
        (lambda td: td["observation"], "returned a Tensor"),
    ],
)
def test_touching_an_undeclared_key_names_it(work, message, concurrent):
    with pytest.raises(wb.TransformError, match=f"Do failed.*{message}"):
        step(Do(work, ["observation", ("g", "x")], ["out"]), concurrent=concurrent)


def test_after_a_failure_nothing_starts_and_results_are_dropped():
    started, failing = [], threading.Event()

    class Judge(Do):
        pass

    def fail(td):
        failing.set()
        raise OSError("judge is down")

    def slow(td):
        failing.wait(PATIENCE)
        while not any(future.done() for future in list(env.graph._running)):
            time.sleep(0.01)
        return {"a": 1}

    later = Do(lambda td: started.append("later"), ["a"], ["b"])
    env = wb.TransformedEnv(Counter(), Do(slow, [], ["a"]), later, Judge(fail), concurrent=True)
    td = constant(1)(env.reset())
    with pytest.raises(wb.TransformError, match=r"Judge failed.*judge is down") as caught:
        env.step(td)
    assert isinstance(caught.value.__cause__, OSError)
    assert not started and "next" not in td


def test_after_an_interrupt_a_step_gets_its_own_results():
    calls, release = itertools.count(), threading.Event()

    def work(td):
        call = next(calls)
        if call == 0:
            time.sleep(0.05)
            _thread.interrupt_main()
            release.wait(PATIENCE)
        return {"call": call}

    env = wb.TransformedEnv(Counter(), Do(work, [], ["call"]), concurrent=True)
    with pytest.raises(KeyboardInterrupt):
        env.rollout(1)
    release.set()
    assert env.rollout(1)["next", "call"].item() == 1


def test_an_executor_can_be_given_and_keeps_the_callers_grad_mode():
    def work(td):
        return {"where": threading.current_thread().name, "grad": torch.is_grad_enabled()}

    with ThreadPoolExecutor(1, "mine") as pool, torch.no_grad():
        out = step(Do(work, [], ["where", "grad"]), concurrent=pool)
    assert out["where"].startswith("mine") and not out["grad"]


def test_threads_keep_the_callers_autocast():
    square = Do(lambda td: {"product": torch.ones(2, 2) @ torch.ones(2, 2)}, [], ["product"])
    with torch.autocast("cpu", torch.bfloat16):
        assert step(square)["product"].dtype == torch.bfloat16
    assert step(square)["product"].dtype == torch.float32


def test_what_cannot_run_a_graph_is_refused():
    with pytest.raises(TypeError, match="True, False or an Executor, not 4"):
        step(concurrent=4)
    with ProcessPoolExecutor(1) as pool, pytest.raises(TypeError, match="lose its state"):
        wb.TransformedEnv(Counter()).concurrent = pool


class Term(wb.RewardTerm):
    def __init__(self, name, scores, weight=1.0, shaping=False):
        super().__init__({name: weight}, shaping=shaping)
        self.scores = torch.tensor(scores)[:, None]

    def step(self, root, td):
        td[self.term_keys[0]] = self.scores


NAN = math.nan


@pytest.mark.parametrize("order", list(itertools.permutations(range(4))))
def test_the_sum_does_not_depend_on_the_order_of_appending(order):
    terms = [
        Term("a", [1.0, NAN, NAN, 2.0], 2),
        Term("a", [1.0, 3.0, NAN, NAN]),
        Term("shaping", [1.0, 1.0, 1.0, NAN], -0.5, shaping=True),
        Term("logged", [NAN, math.inf, 5.0, 5.0], 0),
    ]
    terms = [terms[i] for i in order]
    terms.insert(order[0], wb.RewardScaling())  # Forces a sum before all terms are in.
    out = wb.TransformedEnv(Counter([9] * 4), *terms).rollout(1, constant(NAN))["next"]
    expected = torch.tensor([2.5, 2.5, NAN, 4.0])
    torch.testing.assert_close(out["reward"].flatten(), expected, equal_nan=True)
    assert set(out["rewards"].keys()) == {"a", "a_2", "shaping", "logged"}


def test_terms_add_to_the_envs_own_reward_before_it_is_next_read():
    env = wb.TransformedEnv(Counter([9]), Term("cost", [1.0], -0.25, True), wb.RewardSum())
    assert flat(env.rollout(2, constant(1))["next", "episode_reward"]) == [[0.75, 1.5]]
    with pytest.raises(wb.TransformError, match=r"Term\(big\) makes the reward of row 0 infinite"):
        env.append_transform(Term("big", [math.inf])).rollout(1)
