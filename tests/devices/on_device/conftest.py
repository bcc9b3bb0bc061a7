"""These tests run in a process that has the simulated device, which test_modes.py starts.

To run some alone: WORKBENCH_SIM=cuda pytest tests/devices/on_device -k NAME
"""

import gc
import os

import pytest

if "WORKBENCH_SIM" in os.environ:
    from tests.devices import simulation

    simulation.install(os.environ["WORKBENCH_SIM"])
else:
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(autouse=True, scope="session")
def quick_collections():
    """Each ``gc.collect`` would otherwise go through all that the libraries have imported."""
    gc.freeze()


@pytest.fixture
def card():
    """The device, with an empty account. A change to its capacity lasts for one test."""
    capacity = simulation.card.capacity
    simulation.card.clear()
    yield simulation.card
    simulation.card.capacity, simulation.card.is_hollow = capacity, False
    simulation.card.watchers.clear()
