"""The benchmark tables and the comparison of two commits, on made-up timings."""

import random
import subprocess
from functools import partial

import pytest

from tests.benchmarks import compare
from tests.benchmarks.report import Timing, side_by_side


class Machine:
    """Timings with independent noise, and a drift that slows everything as the hours go by."""

    def __init__(self, seed, noise=0.04, drift=0.01):
        self.random, self.noise, self.drift = random.Random(seed), noise, drift
        self.slow = 1.0

    def run(self, cost):
        self.slow *= 1 + self.drift
        return cost * self.slow * self.random.lognormvariate(0, self.noise)

    def commit(self, costs):
        return {name: partial(self.run, cost) for name, cost in costs.items()}


COSTS = {f"work{i}": 0.001 for i in range(30)}


def marks(machine, head):
    changes, _ = compare.measure(machine.commit(COSTS), machine.commit(head))
    return {name: c.verdict for name, c in changes.items() if c.verdict in ("improved", "worsened")}


@pytest.mark.parametrize("noise", [0.002, 0.04, 0.3])
def test_a_commit_against_itself_marks_nothing(noise):
    assert [marks(Machine(seed, noise), COSTS) for seed in range(10)] == [{}] * 10


@pytest.mark.parametrize("noise", [0.002, 0.04, 0.1])
def test_planted_changes_of_thirty_percent_are_marked_and_nothing_else(noise):
    head = COSTS | {"work3": 0.0013, "work7": 0.0007}
    for seed in range(10):
        assert marks(Machine(seed, noise), head) == {"work3": "worsened", "work7": "improved"}


def test_runs_alternate_and_only_doubtful_benchmarks_run_longer():
    log = []

    def run(label, name):
        log.append(f"{label} {name}")
        return {"jumpy": 1.0 + len(log) % 3, "skips": None}.get(name, 1.0)

    sides = [
        {name: partial(run, label, name) for name in ("steady", "jumpy", "skips", label)}
        for label in ("old", "new")
    ]
    changes, unpaired = compare.measure(*sides, looks=(2, 3))
    assert log == [
        *("old steady", "new steady", "old jumpy", "new jumpy", "old skips", "new skips"),
        *("new steady", "old steady", "new jumpy", "old jumpy"),
        *("old jumpy", "new jumpy"),
    ]
    assert [change.verdict for change in changes.values()] == ["unchanged", "unclear"]
    assert unpaired == [["old"], ["new"]]


def cells(text):
    return [[c.strip() for c in line.split(" | ")] for line in text.splitlines() if line[:1] == "|"]


def test_the_table_has_means_rates_changes_and_counts():
    name = "tests/benchmarks/test_envs.py::test_step[a|b]"
    changes = {name: compare.Change([0.002] * 3, [0.0026] * 3, risk=0.01, floor=0.05)}
    text = compare.markdown("aaa", "bbb", changes, [[], ["fresh"]])
    assert "**0 improved, 1 worsened**" in text and "Only in head: `fresh`." in text
    assert cells(text)[2] == [
        *(r"| `envs: step[a\|b]`", "2.00 ms", "2.60 ms", "500", "385"),
        *("+30.0%", "0.0%", "3", "**worsened** |"),
    ]


def test_side_by_side_gives_ratios_their_geometric_mean_and_memory():
    text = side_by_side(
        [
            Timing("grpo", "short", "trl", 16.0, 4000),
            Timing("grpo", "short", "workbench", 2.0, 1500),
            Timing("grpo", "long", "workbench", 10.0),
            Timing("grpo", "long", "trl", 20.0),
        ]
    )
    assert cells(text)[3][1:] == ["trl", "16.0 s", "8.00×", "4,000 MB    |"]
    assert cells(text)[-1][:4] == ["| geometric mean of 2", "trl", "", "4.00×"]


# The "timer" is a counter that the work advances, so that no real time is measured.
BENCHMARK = """
import pytest, workbench
clock = [0.0]

@pytest.mark.benchmark(timer=lambda: clock[0])
@pytest.mark.parametrize("work", workbench.COSTS)
def test_work(benchmark, work):
    benchmark.pedantic(lambda: clock.append(clock.pop() + workbench.COSTS[work]))

def test_broken():
    assert "reply" == print("noise")
"""


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """Two commits of a package that has our name, and a working tree that differs from both."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTEST_ADDOPTS", "-p pytest_benchmark.plugin")
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # Or pytest-benchmark times nothing.
    (tmp_path / "tests/benchmarks").mkdir(parents=True)
    (tmp_path / "tests/benchmarks/test_toy.py").write_text(BENCHMARK)
    (tmp_path / "workbench").mkdir()
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    subprocess.run([*git, "init", "-q"], check=True)
    for cost in (1.0, 1.3):
        (tmp_path / "workbench/__init__.py").write_text(f"COSTS = dict(same=2.0, slowed={cost})")
        subprocess.run([*git, "add", "."], check=True)
        subprocess.run([*git, "commit", "-qm", "Change a cost", "--no-gpg-sign"], check=True)
    (tmp_path / "workbench/__init__.py").write_text("raise RuntimeError('not committed')")


def test_the_command_runs_each_commits_own_code(repository, capsys):
    compare.main(["HEAD~", "--rounds", "2", "-k", "test_work"])
    out, err = capsys.readouterr()
    assert [row[5] for row in cells(out)[2:]] == ["+0.0%", "+30.0%"]
    assert "**0 improved, 1 worsened**, 1 unchanged" in out
    assert "not committed" in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["mian"], "'mian' is not a commit"),
        (["HEAD", "-k", "nothing"], "Check the -k filter"),
        (["HEAD", "-k", "not"], "(?s)pytest failed.*Wrong expression"),
        (["HEAD", "-k", "broken"], "(?s)test_broken failed.*AssertionError"),
    ],
)
def test_a_wrong_commit_or_filter_is_named(repository, arguments, message):
    with pytest.raises(SystemExit, match=message):
        compare.main(arguments)
