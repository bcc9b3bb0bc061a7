"""The same seed gives the tokens, metrics and weights that it gave in each release."""

import pytest

from tests.released.programs import assert_same_outcome, outcome, recorded, seeded_trainer

RECORDS = recorded("seeds.json")


@pytest.mark.parametrize(("folder", "name", "record"), RECORDS)
def test_a_seed_trains_as_it_did(folder, name, record):
    assert_same_outcome(outcome(seeded_trainer(name, record["seed"])), record)


@pytest.mark.parametrize("change", [{"betas": (0.89, 0.999)}, {"weight_decay": 0.01}])
def test_a_small_change_to_the_optimizer_shows_in_the_weights(change):
    _, name, record = RECORDS[0].values
    trainer = seeded_trainer(name, record["seed"])
    trainer.optimizer.param_groups[0].update(change)
    changed = record | {"moved": outcome(trainer)["moved"]}
    with pytest.raises(AssertionError, match="moved/"):
        assert_same_outcome(changed, record)
