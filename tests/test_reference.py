"""The API reference has every public name once, on the page where a reader would look for it."""

import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

import workbench as wb

DOCS = Path(__file__).parents[1] / "docs"
EXPECTED = {
    "wrappers": "ChatPolicy TransformersWrapper vLLMWrapper check",
    "chat": "History ChatFormat episodes Episodes",
    "interfaces": "Generator Scorer Trainable WeightReceiver PromptSource Sampling Sample",
    "tasks": "load_prompts gsm8k answers_match",
    "envs": "ChatEnv GymEnv EnvBase Bounded",
    "transforms": "Transform TransformedEnv Reward RewardTerm",
    "objectives": "GRPOLoss advantages gae",
    "training": "GRPOTrainer Run evaluate Collector",
    "scaling": "AsyncGRPOTrainer start_ray shard on_first_rank",
    "views": "show Dashboard",
    "buffers": "ReplayBuffer SumTree",
    "classic": "PPOLoss MLP",
}


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    app = SimpleNamespace(srcdir=folder, config=SimpleNamespace(root_doc="index"))
    runpy.run_path(str(DOCS / "_ext" / "reference.py"))["write_pages"](app)
    return {path.stem: path.read_text("utf-8") for path in (folder / "api").iterdir()}


def names_on(page):
    return re.findall(r"(?m)^\.\. (?:auto\w+|py:data):: (\w+)(?:\(\))?$", page)


def test_every_public_name_is_on_one_page_that_the_site_lists(pages):
    assert sorted(name for page in pages.values() for name in names_on(page)) == sorted(wb.__all__)
    listed = re.findall(r"(?m)^api/(\w+)$", (DOCS / "reference.md").read_text("utf-8"))
    assert sorted(listed) == sorted(pages)


@pytest.mark.parametrize("page", EXPECTED)
def test_names_are_on_the_page_of_their_topic(page, pages):
    assert set(EXPECTED[page].split()) <= set(names_on(pages[page]))


def test_a_protocol_lists_every_method_that_it_asks_for(pages):
    listed = re.search(r"Trainable\(\)\n   :members: (.*)", pages["interfaces"])[1].split(", ")
    assert {"log_probs", "device", "accumulating", "save"} <= set(listed)
