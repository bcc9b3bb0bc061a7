"""Every name, argument, flag, batch key and metric of a release is still there, and unchanged."""

import pytest

import workbench as wb
from tests.released import api
from tests.released.programs import RELEASES


@pytest.fixture(scope="module")
def today():
    return api.describe()


def snapshot(folder):
    return api.from_text((folder / "api.txt").read_text("utf-8"))


@pytest.mark.parametrize("folder", RELEASES, ids=lambda folder: folder.name)
def test_the_released_api_holds(folder, today):
    found = api.breaks(snapshot(folder), today)
    assert not found, "\n".join(found)


def test_a_snapshot_loses_nothing_by_leaving_out_inherited_members(today):
    text = api.to_text(today)
    assert len(text.splitlines()) < len(today) and api.from_text(text) == today


def test_changes_to_the_package_itself_are_found(monkeypatch):
    before = api.names([])
    monkeypatch.setattr(wb, "__all__", [name for name in wb.__all__ if name != "pad"])
    monkeypatch.setattr(wb.SumTree.search, "__code__", (lambda self, masses: None).__code__)
    monkeypatch.delattr(wb.SumTree, "total")
    assert sorted(api.breaks(before, api.names([]))) == [
        "SumTree.search was (mass), and is (masses)",
        "SumTree.total is gone",
        "pad is gone",
    ]


@pytest.mark.parametrize(
    ("name", "changed"),
    [
        ("AsyncGRPOTrainer.step", None),
        ("GRPOTrainer.optimizer", None),
        ("GRPOTrainer.lr", "read-only"),
        ("Reward < RewardTerm", None),
        ("kl.k3", None),
        ("workbench train --lora", None),
        ("workbench train --objective dapo", None),
        ("workbench train --steps", "default: 50"),
        ("workbench train --steps", "required"),
        ("workbench train argument 1", None),
        ("episodes['reward']", "torch.float32 [1]"),
        ("metrics['logprob_gap']", None),
    ],
)
def test_a_planted_change_is_found(name, changed):
    released = snapshot(RELEASES[0])
    planted = {key: text for key, text in (released | {name: changed}).items() if text is not None}
    (found,) = api.breaks(released, planted)
    assert found.startswith(name)


@pytest.mark.parametrize(
    ("new", "holds"),
    [
        ("(a, b=1, d=3, *, c=2, e=4, **options)", True),
        ("(a=0, b=1, c=2, **renamed)", True),
        ("(a, b=1, *, c=2, seed=0)", True),
        ("(a, b=1, *, c=2, other=0)", False),  # The options included a seed.
        ("(a, b=1, *, c=2)", False),
        ("(a, *, c=2, **options)", False),
        ("(x, b=1, *, c=2, **options)", False),
        ("(a, d=3, b=1, *, c=2, **options)", False),
        ("(a, b=2, *, c=2, **options)", False),
        ("(a, b, *, c=2, **options)", False),
        ("(a, *, b=1, c=2, **options)", False),
        ("(a, /, b=1, *, c=2, **options)", False),
        ("(a, b=1, *, c=2, d, **options)", False),
    ],
)
def test_a_signature_may_only_grow(new, holds):
    assert api.accepts_every_call("(a, b=1, *, c=2, **options)", new, {"seed"}) == holds
