"""The replies that docs/tasks.md lists as right and wrong are judged so."""

import re
from pathlib import Path

import pytest

import workbench as wb

PAGE = (Path(__file__).parents[2] / "docs" / "tasks.md").read_text("utf-8")


def cases(header):
    """A gold, a reply and its verdict, from a table whose cells list them in backticks."""
    table = PAGE[PAGE.index(header) :].partition("\n\n")[0]
    for line in table.splitlines()[2:]:
        (gold,), right, wrong = (re.findall("`(.+?)`", cell) for cell in line.split("|")[1:4])
        yield from ((gold, reply, reply in right) for reply in right + wrong)


@pytest.mark.parametrize(("gold", "reply", "matches"), [*cases("| Gold | Matches |")])
def test_the_table_of_answers(gold, reply, matches):
    assert wb.answers_match(reply, gold) == matches


@pytest.mark.parametrize(("label", "reply", "is_paid"), [*cases("| Label | Paid |")])
def test_the_table_of_labels(label, reply, is_paid):
    labels = ["positive", "negative", "card_not_working", "virtual_card_not_working"]
    assert wb.AnswerReward(labels=labels).fn(reply, label) == is_paid
