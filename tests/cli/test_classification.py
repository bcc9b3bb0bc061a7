"""Labels train with no reward function, and the warnings about answers reach the user."""

import json
from pathlib import Path

import pytest
import torch

import workbench as wb
from tests.tiny import tiny_model, tiny_tokenizer
from workbench.chat.interfaces import Sample
from workbench.cli.main import main
from workbench.cli.report import report
from workbench.tasks.correct import best_constant

SMALL = ["--model", "model", "--prompts", "4", "--group-size", "2", "--steps", "1", "--out", "run"]
PASSAGE = "we add them all " * 5


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """A tiny model that calls every other text positive, and the rest both things."""
    monkeypatch.chdir(tmp_path)
    wb.TransformersWrapper(tiny_model(), tiny_tokenizer()).save("model")
    lines = ["Fine,positive", "Dull,negative", "Good,positive", "Bad,negative"]
    Path("reviews.csv").write_text("\n".join(["text,label", *lines]))
    Path("essays.jsonl").write_text(json.dumps({"prompt": "Why?", "answer": PASSAGE}))

    def sample(self, prompts, limits):
        replies = ["A positive review.", "Both positive and negative."] * len(prompts)
        ids = [[*tiny_tokenizer().encode(reply), min(self.format.stop_ids)] for reply in replies]
        return [Sample(torch.tensor(x), -torch.ones(len(x)), "stop") for x in ids[: len(prompts)]]

    monkeypatch.setattr(wb.TransformersWrapper, "sample", sample)


def test_a_table_of_labels_trains_and_is_evaluated(capsys):
    template = ["--prompt-template", "Positive or negative? {text}"]
    assert not main(["train", "reviews.csv", *template, *SMALL])
    assert wb.Run.load("run").metrics[0]["reward"] == 2 / 8
    assert not main(["eval", "reviews.csv", *template, "--model", "run/model"])
    assert "Accuracy 50.0%" in capsys.readouterr().out


@pytest.mark.parametrize("command", [["train", *SMALL], ["data", "--model", "model"]])
def test_a_command_tells_of_an_answer_that_cannot_be_paid(command):
    with pytest.warns(UserWarning, match="In 1 of 1 rows"):
        assert not main([command[0], "essays.jsonl", *command[1:]])


def test_a_function_around_the_checker_gets_both_warnings():
    def correct(response, answer):
        return float(wb.answers_match(response, answer))

    def trainer(rows):
        env = wb.ChatEnv(rows, 2, 4).append_transform(wb.Reward(correct))
        return wb.GRPOTrainer(wb.TransformersWrapper.from_pretrained("model"), env)

    with pytest.warns(UserWarning, match="In 1 of 1 rows"):
        trainer(wb.load_prompts("essays.jsonl"))
    labelled = trainer(wb.load_prompts("reviews.csv", prompt_template="Mood? {text}"))
    with pytest.warns(UserWarning, match="6 of 8 replies hold their row's answer") as caught:
        labelled.train(2, progress=False)
    assert sum("hold their row's" in str(warning.message) for warning in caught) == 1


def train_and_report(monkeypatch, capsys, right_before, right_after, *flags):
    """Of 40 held-out texts, 24 are positive. The first few get the right reply, and no others."""
    labels = ["positive", "negative"] * 16 + ["positive"] * 8
    rows = [{"prompt": f"Text {n}", "answer": label} for n, label in enumerate(labels)]
    rows += [{"prompt": "Text without a label"}]
    Path("held.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    def sample(self, prompts, limits):
        right = right_after if self.version else right_before
        replies = labels[:right] + ["Hm"] * (41 - right)
        ids = [[*tiny_tokenizer().encode(reply), min(self.format.stop_ids)] for reply in replies]
        return [Sample(torch.tensor(x), -torch.ones(len(x)), "stop") for x in ids[: len(prompts)]]

    monkeypatch.setattr(wb.TransformersWrapper, "sample", sample)
    lines = [{"prompt": word, "answer": labels[n]} for n, word in enumerate("wxyz")]
    Path("train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in lines))
    assert not main(["train", "train.jsonl", "--eval", "held.jsonl", *SMALL, *flags])
    return capsys.readouterr().out


@pytest.mark.parametrize(("right", "is_doubted"), [(26, True), (40, False)])
def test_the_report_tells_a_gain_from_the_best_constant(monkeypatch, capsys, right, is_doubted):
    printed = train_and_report(monkeypatch, capsys, 4, right)
    # Agresti and Min's interval, from the counts of prompts that got better and worse.
    better, worse, count = right - 4 + 0.5, 0.5, 42
    centre = (better - worse) / count
    half = 1.959964 * (better + worse - (better - worse) ** 2 / count) ** 0.5 / count
    assert f"{(right - 4) / 40:+.1%} ({centre - half:+.1%} to {centre + half:+.1%})" in printed
    assert "The best constant answer, 'positive', gets 60.0%." in printed
    assert ("not clearly better" in printed) == is_doubted


def test_a_reward_function_is_not_compared_with_a_constant(monkeypatch, capsys):
    Path("own.py").write_text("def short(response):\n    return float(len(response) < 3)")
    printed = train_and_report(monkeypatch, capsys, 30, 0, "--reward", "own.py:short")
    assert f"{30 / 41:+.1%} (" in printed and "constant" not in printed


def test_a_resumed_run_reports_its_gain_unless_it_began_without_marks(monkeypatch, capsys):
    train_and_report(monkeypatch, capsys, 4, 26)
    assert not main(["train", "--resume", "--out", "run", "--steps", "2"])
    assert "gain   +55.0%" in capsys.readouterr().out
    run = wb.Run.load("run")
    del run.summary["before"]["marks"]
    report(run, ())
    assert "gain " not in capsys.readouterr().out


def test_examples_open_each_prompt_in_training_resuming_and_evaluation(monkeypatch, tmp_path):
    Path("shown.csv").write_text("text,label\nGreat,positive\nAwful,negative")
    Path("held.jsonl").write_text(json.dumps({"text": "So-so", "label": "negative", "system": "S"}))
    seen, sample = set(), wb.TransformersWrapper.sample

    def watch(self, prompts, limits):
        seen.update(tiny_tokenizer().decode(prompt) for prompt in prompts)
        return sample(self, prompts, limits)

    def rendered(system, word):
        turns = ["Mood? Great", "positive", "Mood? Awful", "negative", f"Mood? {word}"]
        roles = ["system", "user", "assistant", "user", "assistant", "user"]
        chat = [{"role": r, "content": c} for r, c in zip(roles, [system, *turns], strict=True)]
        return tiny_tokenizer().apply_chat_template(
            chat, tokenize=False, add_generation_prompt=True
        )

    monkeypatch.setattr(wb.TransformersWrapper, "sample", watch)
    flags = ["--examples", "shown.csv", "--prompt-template", "Mood? {text}", "--system", "Sort."]
    training = {rendered("Sort.", word) for word in ("Fine", "Dull", "Good", "Bad")}
    commands = [
        (["train", "reviews.csv", "--eval", "held.jsonl", *flags, *SMALL], ".", training),
        (["eval", "held.jsonl", "--model", "run/model", *flags], ".", set()),
        (["train", "--resume", "--out", str(tmp_path / "run"), "--steps", "2"], "model", training),
    ]
    for command, folder, expected in commands:
        seen.clear()
        monkeypatch.chdir(folder)
        assert not main(command)
        assert seen == expected | {rendered("S", "So-so")}
    assert not main(["export", str(tmp_path / "run"), "--out", str(tmp_path / "shipped")])
    assert "with solved examples" in (tmp_path / "shipped" / "README.md").read_text()


def test_evaluation_refuses_examples_that_give_its_answers_away(capsys):
    Path("shown.jsonl").write_text(json.dumps({"prompt": "  DULL", "answer": "negative"}))
    Path("held.jsonl").write_text(json.dumps({"prompt": "Dull", "answer": "bad", "system": "S"}))
    assert main(["eval", "held.jsonl", "--model", "model", "--examples", "shown.jsonl"]) == 1
    assert "1 of the --examples are also in held.jsonl, as is 'dull'" in capsys.readouterr().err


def test_the_best_constant_is_paid_for_every_way_of_writing_it():
    rows = [{"answer": answer} for answer in ("7", "5", "5.0", "$5", "7", None)]
    assert best_constant(rows) == ("5", [False, True, True, True, False, False])
    assert best_constant(rows[-1:]) is None


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        (["--examples", "open.jsonl"], "Row 1 of --examples has no answer"),
        (["--examples", "reviews.csv", "--input-mode", "text"], "--examples are chat turns"),
        (["--examples", "essays.jsonl", "--eval", "essays.jsonl"], "of the --examples are also in"),
    ],
)
def test_examples_that_cannot_be_shown_are_refused(capsys, flags, error):
    Path("open.jsonl").write_text(json.dumps({"prompt": "Why?"}))
    assert main(["train", "essays.jsonl", *flags, *SMALL]) == 1
    assert error in capsys.readouterr().err
