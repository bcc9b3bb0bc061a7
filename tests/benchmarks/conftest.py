"""End a benchmark run with a table of each peer's time over workbench's."""

import os

import pytest

from tests.benchmarks.report import Timing, is_ours, side_by_side

TIMINGS = pytest.StashKey[list[Timing]]()


def side_of(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return str(parameters.get("side", "workbench"))


def pytest_collection_modifyitems(config, items):
    # A comparison of two commits has no use for the peers, which are the same in both.
    if os.environ.get("WORKBENCH_BENCH_PEERS") == "0":
        config.hook.pytest_deselected(items=[i for i in items if not is_ours(side_of(i))])
        items[:] = [i for i in items if is_ours(side_of(i))]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    result = yield  # Raises if the test failed, so a wrong result is never listed as a fast one.
    benchmark = getattr(item, "funcargs", {}).get("benchmark")
    if benchmark is not None and benchmark.stats is not None:
        timing = Timing(
            family=item.path.stem.removeprefix("test_"),
            work=benchmark.group or item.name,
            side=side_of(item),
            seconds=benchmark.stats.stats.median,
            peak_mb=benchmark.extra_info.get("peak_rss_mb"),
        )
        item.config.stash.setdefault(TIMINGS, []).append(timing)
    return result


@pytest.hookimpl(wrapper=True)
def pytest_terminal_summary(terminalreporter, config):
    result = yield
    if timings := config.stash.get(TIMINGS, []):
        terminalreporter.section("side by side (above 1×, workbench is faster)")
        terminalreporter.write_line(side_by_side(timings))
    return result
