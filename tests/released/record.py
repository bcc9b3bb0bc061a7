"""Record the installed release in ``tests/released/VERSION``: ``python -m tests.released.record``.

Run it once, on the commit that is released. A recording is never made again from later code.
"""

import itertools
import json
import shutil
import sys
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import workbench as wb
from tests.released import api, programs, stored


def layout(value, depth, indent=""):
    """JSON with a line for each entry, down to ``depth`` levels."""
    if not depth or not isinstance(value, dict | list) or not value:
        return json.dumps(value)
    inner, is_dict = indent + " ", isinstance(value, dict)
    pairs = [(f"{json.dumps(k)}: ", v) for k, v in value.items()] if is_dict else []
    pairs = pairs or [("", v) for v in value]
    lines = ",\n".join(inner + key + layout(v, depth - 1, inner) for key, v in pairs)
    return f"{{\n{lines}\n{indent}}}" if is_dict else f"[\n{lines}\n{indent}]"


def write_results(path, results, depth):
    rounded = json.loads(json.dumps(results), parse_float=lambda text: float(f"{float(text):.7g}"))
    path.write_text(layout(rounded, depth) + "\n", "utf-8")


def record_api(folder):
    (folder / "api.txt").write_text(api.to_text(api.describe()), "utf-8")


def steady_run(name):
    """The run with the first seed whose tokens are far from ties.

    The outcome must survive a change in the weights that is some thirty times their rounding.
    """
    for seed in itertools.count():
        found = programs.outcome(programs.seeded_trainer(name, seed))
        try:
            for jitter in (2e-6, -2e-6):
                shaken = programs.outcome(programs.seeded_trainer(name, seed, jitter))
                programs.assert_same_outcome(shaken, found)
        except AssertionError as error:
            print(f"{name}: seed {seed} is too near a tie: {error}")
        else:
            return {"seed": seed, **found}


def record_seeds(folder):
    write_results(folder / "seeds.json", {name: steady_run(name) for name in programs.RUNS}, 3)


def record_runs(folder):
    results = {}
    for name, make in stored.TRAINERS.items():
        with TemporaryDirectory() as scratch:
            with make(out=scratch) as trainer:
                trainer.train(2, progress=False)
            with chdir(scratch):
                shutil.make_archive(str(folder / f"run-{name}"), "zip")
            with make(out=scratch, resume=True) as trainer:
                results[name] = programs.outcome(trainer, 4)
    write_results(folder / "runs.json", results, 3)


def record_buffers(folder):
    results = {}
    for name, make in stored.BUFFERS.items():
        stored.use_buffer(buffer := make())
        buffer.save(folder / "buffers" / name)
        results[name] = stored.go_on_with_buffer(buffer)
    write_results(folder / "buffers.json", results, 2)


def record_envs(folder):
    results = {}
    (folder / "envs").mkdir(exist_ok=True)
    for name in stored.ENVS:
        with stored.open_env(name) as env:
            env.set_seed(7)
            stored.go_on_with_env(env)
            (folder / "envs" / f"{name}.json").write_text(json.dumps(env.state_dict()) + "\n")
            results[name] = stored.go_on_with_env(env)
    write_results(folder / "envs.json", results, 2)


PARTS = {
    "api": record_api,
    "seeds": record_seeds,
    "runs": record_runs,
    "buffers": record_buffers,
    "envs": record_envs,
}

if __name__ == "__main__":
    target = Path(__file__).resolve().parent / wb.__version__
    target.mkdir(exist_ok=True)
    for part in sys.argv[1:] or PARTS:
        print(f"Recording {part} from {Path(wb.__file__).parent}")
        PARTS[part](target)
