"""Time two commits in turn, and print a Markdown table of what changed beyond the noise.

python -m tests.benchmarks.compare main HEAD -k classic
"""

import argparse
import importlib.util
import io
import json
import math
import os
import site
import subprocess
import sys
import tempfile
import venv
import zipfile
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean, geometric_mean, stdev

from scipy.stats import t as student

from tests.benchmarks.report import duration, figure, table

# The chance that two like commits get any mark at all, however many benchmarks there are.
FALSE_ALARM = 0.001
# Results are judged after this many rounds. Only those still in doubt go on to the next number.
LOOKS = (8, 16, 32, 64)


class ComparisonError(Exception):
    pass


@dataclass
class Change:
    """One benchmark's seconds in each round, and the log ratios of head to base."""

    base: list[float]
    head: list[float]
    risk: float
    floor: float

    def __post_init__(self):
        logs = [math.log(b / a) for a, b in zip(self.base, self.head, strict=True)]
        self.size = fmean(logs)
        # A paired t interval. The two runs of a round are neighbours in time, so drift cancels.
        self.noise = student.isf(self.risk / 2, len(logs) - 1) * stdev(logs) / len(logs) ** 0.5

    @property
    def verdict(self):
        least = math.log1p(self.floor)
        if abs(self.size) > max(self.noise, least):
            return "worsened" if self.size > 0 else "improved"
        # In doubt if it looks like a change, or if the noise could hide one of four floors.
        doubt = abs(self.size) > least or abs(self.size) + self.noise > 4 * least
        return "unclear" if doubt else "unchanged"


def measure(base, head, *, looks=LOOKS, floor=0.05):
    """``(changes, unpaired)``. A side maps names to functions that give seconds or None."""
    seconds = {name: ([], []) for name in head if name in base}
    changes, names = {}, list(seconds)
    for number in range(1, looks[-1] + 1):
        print(f"round {number}: {len(names)} benchmarks", file=sys.stderr)
        for name in names:
            for side in (0, 1) if number % 2 else (1, 0):
                seconds[name][side].append((base, head)[side][name]())
        # One that skips itself, for want of a GPU perhaps, cannot be compared.
        names = [name for name in names if None not in seconds[name][0] + seconds[name][1]]
        if number == 1:
            if not names:
                raise ComparisonError("No benchmark ran in both commits. Check the -k filter.")
            risk = FALSE_ALARM / len(names) / len(looks)
        if number in looks:
            changes |= {name: Change(*seconds[name], risk, floor) for name in names}
            names = [name for name in names if changes[name].verdict == "unclear"]
            if not names:
                break
    return changes, [[name for name in side if name not in seconds] for side in (base, head)]


def markdown(base, head, changes, unpaired):
    rows = []
    for name, change in changes.items():
        before, after = geometric_mean(change.base), geometric_mean(change.head)
        verdict = change.verdict
        row = [f"`{short(name)}`", duration(before), duration(after)]
        row += [figure(1 / before), figure(1 / after), f"{math.expm1(change.size):+.1%}"]
        row += [f"{math.expm1(change.noise):.1%}", str(len(change.base))]
        rows.append(
            [*row, {"unchanged": "", "unclear": "too noisy"}.get(verdict, f"**{verdict}**")]
        )
    count = [change.verdict for change in changes.values()].count
    header = ["Benchmark", "Base mean", "Head mean", "Base ops/s", "Head ops/s"]
    parts = [
        f"### Benchmarks: base {base}, head {head}",
        f"**{count('improved')} improved, {count('worsened')} worsened**, "
        f"{count('unchanged')} unchanged, {count('unclear')} too noisy to tell.",
        table([*header, "Change in time", "Noise", "Rounds", ""], rows),
    ]
    for side, names in zip(("base", "head"), unpaired, strict=True):
        if names:
            parts.append(f"Only in {side}: " + ", ".join(f"`{short(n)}`" for n in names) + ".")
    return "\n\n".join(parts)


def short(name):
    return name.removeprefix("tests/benchmarks/test_").replace(".py::test_", ": ")


def call(*command, allow=(0,), **options):
    done = subprocess.run(command, capture_output=True, **options)
    if done.returncode not in allow:
        output = (done.stdout + done.stderr).decode(errors="replace")[-4000:]
        raise ComparisonError(f"{' '.join(map(str, command))} failed:\n{output}")
    return done.stdout


def resolve(revision):
    command = ("git", "rev-parse", "--verify", "--quiet", "--end-of-options")
    commit = call(*command, f"{revision}^{{commit}}", allow=(0, 1)).decode().strip()
    if not commit:
        raise ComparisonError(f"{revision!r} is not a commit here. Check it, or run `git fetch`.")
    return commit


class Checkout:
    """A commit's files and extension, apart from the working tree and from any installed copy."""

    def __init__(self, commit, folder):
        print(f"preparing {commit[:8]}", file=sys.stderr)
        self.tree, self.log = folder / "tree", folder / "log.txt"
        root = call("git", "rev-parse", "--show-toplevel").decode().strip()
        archive = call("git", "archive", "--format=zip", commit, cwd=root)
        zipfile.ZipFile(io.BytesIO(archive)).extractall(self.tree)
        if not (self.tree / "tests" / "benchmarks").is_dir():
            raise ComparisonError(f"{commit[:8]} has no tests/benchmarks. Choose a later commit.")
        if (self.tree / "native").is_dir():
            self._build(commit, folder.parent)

        # An editable install outranks sys.path, and would have both commits time the working
        # tree. A bare environment that lists our packages' folders does not run its import hook.
        builder = venv.EnvBuilder(symlinks=True)
        builder.create(folder / "env")
        self.python = builder.ensure_directories(folder / "env").env_exe
        where = call(self.python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))")
        paths = "\n".join([str(self.tree), *site.getsitepackages()])
        Path(where.decode().strip(), "compare.pth").write_text(paths, encoding="utf-8")

    def _build(self, commit, cache):
        # Two commits with the same C++ and the same build settings share one build.
        sources = call("git", "rev-parse", f"{commit}:native", f"{commit}:pyproject.toml")
        wheels = cache / "-".join(name[:12] for name in sources.decode().split())
        if not wheels.exists():
            options = ["--no-deps", "--wheel-dir", wheels]
            if all(map(importlib.util.find_spec, ("scikit_build_core", "pybind11"))):
                options.append("--no-build-isolation")
            call(sys.executable, "-m", "pip", "wheel", *options, self.tree)
        with zipfile.ZipFile(next(wheels.glob("*.whl"))) as wheel:
            extensions = [name for name in wheel.namelist() if name.endswith(".so")]
            wheel.extractall(self.tree, extensions)

    @contextmanager
    def timers(self, keyword):
        """For each benchmark that matches, a function that runs it and gives its median seconds."""
        command = [self.python, "-P", Path(__file__).with_name("serve.py"), "tests/benchmarks"]
        environment = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}
        environment |= {"WORKBENCH_BENCH_PEERS": "0", "PYTHONHASHSEED": "0"}
        options = {"cwd": self.tree, "env": environment, "text": True}
        options |= {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}

        def reply():
            if line := server.stdout.readline():
                return json.loads(line)
            raise ComparisonError(f"pytest failed:\n{self.log.read_text(errors='replace')[-4000:]}")

        def run(name):
            print(json.dumps(name), file=server.stdin, flush=True)
            if "error" in (result := reply()):
                raise ComparisonError(f"{name} failed:\n{result['error'][-4000:]}")
            return result.get("seconds")

        with (
            self.log.open("w") as log,
            subprocess.Popen([*command, "-qk", keyword], stderr=log, **options) as server,
        ):
            yield {name: partial(run, name) for name in reply()}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("base", help="a commit, branch or tag")
    parser.add_argument("head", nargs="?", default="HEAD", help="another (default: HEAD)")
    parser.add_argument("-k", default="", metavar="FILTER", help="pytest's -k expression")
    parser.add_argument(
        "--rounds",
        type=int,
        nargs="+",
        default=LOOKS,
        help="judge after each of these; only results in doubt go on (default: %(default)s)",
    )
    parser.add_argument(
        "--floor", type=float, default=0.05, help="the least change to mark (default: %(default)s)"
    )
    options = parser.parse_args(arguments)
    if min(options.rounds) < 2 or not options.floor > 0:
        parser.error("--rounds must be at least 2 to measure noise, and --floor must be above 0")
    try:
        commits = [resolve(options.base), resolve(options.head)]
        if call("git", "status", "--porcelain", "--untracked-files=no"):
            print("Changes that are not committed are not timed.", file=sys.stderr)
        with ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="workbench-compare-"))
            sides = [
                stack.enter_context(Checkout(commit, Path(folder, side)).timers(options.k))
                for commit, side in zip(commits, ("base", "head"), strict=True)
            ]
            found = measure(*sides, looks=sorted(set(options.rounds)), floor=options.floor)
    except ComparisonError as error:
        sys.exit(f"error: {error}")
    print(markdown(*(commit[:8] for commit in commits), *found))


if __name__ == "__main__":
    main()
