"""An untrusted notebook removes the style sheet, and every view must still be readable."""

from itertools import pairwise

import pytest
from bs4 import BeautifulSoup

import workbench as wb
from tests.buffers.helpers import filled
from tests.tasks.scripted import Scripted, play
from tests.views.runs import made_up


def rollout():
    terms = wb.Reward(lambda response: {"a": len(response), "b": 0}, {"a": 1.0, "b": 1.0})
    return play([{"prompt": "2 + 3?", "answer": "82"}], ["5", "66"], terms)


VIEWS = {
    "tokens": lambda: wb.show(rollout(), "advantage", display=False),
    "mask": lambda: wb.show(rollout(), display=False),
    "tree": lambda: wb.show_tree(rollout(), display=False),
    "playground": lambda: wb.playground(Scripted("a"), Scripted("b"), display=False),
    "run": lambda: made_up([0.5], (0.3, 0.9)),
    "history": lambda: wb.History("Hello", [{"name": "add"}]),
    "buffer": lambda: filled(2, sampler=wb.PrioritizedSampler()),
}


@pytest.mark.parametrize("name", VIEWS)
def test_nothing_that_the_style_sheet_spaces_out_runs_together(name):
    page = BeautifulSoup(VIEWS[name]()._repr_html_(), "html.parser")
    rows = page.select(".bar, .end, .facts")
    assert rows
    for row in rows:
        parts = [text for child in row.children if (text := child.get_text())]
        for left, right in pairwise(parts):
            assert left[-1].isspace() or right[0].isspace(), row.get_text()
