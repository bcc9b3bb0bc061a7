"""Run each exercise's own cell, as a reader would: blank, solved, and with typical mistakes."""

import ast
import textwrap
from pathlib import Path

import jupytext
import pytest
import torch

import workbench as wb
from tests.course.answers import RIGHT, WRONG
from tests.tiny import tiny_policy
from workbench import course

BLANK = "    return ..."
# For each exercise: its notebook's imports, and its cell.
CELLS = {}
for path in sorted(Path(__file__).parents[2].glob("notebooks/*.py")):
    first, *others = (cell.source for cell in jupytext.read(path).cells if cell.cell_type == "code")
    imports = [n for n in ast.parse(first).body if isinstance(n, ast.Import | ast.ImportFrom)]
    for cell in others:
        if "course.check(" in cell:
            CELLS[ast.parse(cell).body[0].name] = "\n".join(map(ast.unparse, imports)), cell


def run(name, body=None, instead=None):
    """The value of the exercise's cell, with a body or a whole function typed in."""
    imports, cell = CELLS[name]
    definition, check = cell.rsplit("\n", 1)
    if body is not None:
        definition = definition.replace(BLANK, textwrap.indent(textwrap.dedent(body), "    "))
    scope = {"torch": torch} if body is not None else {}
    exec(f"{imports}\n{instead or definition}", scope)
    return eval(check, scope)


def test_every_exercise_is_in_a_notebook_and_has_answers_here():
    assert list(course.exercises()) == list(CELLS) == list(RIGHT) == list(WRONG)


@pytest.mark.parametrize("name", CELLS)
def test_a_blank_exercise_fails_its_check_without_raising(name, capsys):
    assert CELLS[name][1].splitlines()[1:] == [BLANK, "", "", f"course.check({name})"]
    assert run(name).status == "blank"
    assert capsys.readouterr().out.startswith("Not answered yet.")


@pytest.mark.parametrize("name", CELLS)
def test_the_printed_solution_passes_when_it_is_pasted_in(name, capsys):
    imports, cell = CELLS[name]
    exec(f"{imports}\n{cell.replace('course.check', 'course.solution')}", {})
    printed = capsys.readouterr().out
    arguments = [[a.arg for a in ast.parse(code).body[0].args.args] for code in (printed, cell)]
    assert arguments[0] == arguments[1]
    assert run(name, instead=printed).status == "right"


@pytest.mark.parametrize(("name", "body"), [(n, body) for n in RIGHT for body in RIGHT[n]])
def test_another_right_answer_passes(name, body):
    verdict = run(name, body)
    assert verdict.status == "right", verdict.text


@pytest.mark.parametrize(("name", "hint"), [(n, hint) for n in WRONG for hint in WRONG[n]])
def test_a_typical_mistake_gets_its_hint(name, hint):
    verdict = run(name, WRONG[name][hint])
    assert verdict.status == "wrong" and hint in verdict.text, verdict.text


def test_the_aggregation_can_be_trained_with_as_its_lesson_says():
    objective = wb.Objective(aggregation=course.exercises()["by_root"].solution)
    variety = wb.Reward(lambda response: len(set(response)) + len(response.encode()) / 7)
    env = wb.ChatEnv(["a", "b"], 4, 2).append_transform(variety)
    run = wb.GRPOTrainer(tiny_policy(), env, objective=objective).train(1, progress=False)
    assert run.metrics[0]["grad_norm"] > 0


def test_a_wrong_answer_is_shown_beside_its_input_and_the_right_one():
    assert run("chance_of_signal", "return p").text.splitlines()[1:] == [
        "given: 0.25, 4",
        "your result: 0.25",
        "expected: 0.6797",  # 174 of 256
    ]


def test_an_error_is_shown_with_its_line_and_stays_text():
    def leave_one_out(rewards):
        raise KeyError("<img src=x>")

    verdict = course.check(leave_one_out)
    assert "at: raise KeyError" in verdict.text and "KeyError: '<img src=x>'" in verdict.text
    assert "<img" not in verdict.html


@pytest.mark.parametrize("result", ["'a'", "float('nan')", "[]", "{}", "torch.eye(3)", "wb"])
def test_nonsense_is_wrong_everywhere_and_never_raises(result):
    assert {run(name, f"return {result}").status for name in CELLS} == {"wrong"}


def test_a_branch_with_no_return_is_pointed_out():
    assert "returned nothing" in run("is_pushed", "if advantage > 0:\n    return ratio < 1.2").text


@pytest.mark.parametrize("answer", [lambda rewards: rewards, 0.5])
def test_what_is_not_an_exercises_function_is_refused(answer):
    with pytest.raises(ValueError, match="keep the name"):
        course.check(answer)
