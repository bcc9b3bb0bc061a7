import json
import re
from pathlib import Path

import pytest

from tests.tiny import CHATML, tiny_tokenizer
from workbench.cli.main import main


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("labels.csv").write_text("text,label,id\nGood,positive,1\nVery bad,negative,2\n")
    Path("bare.tsv").write_text("One, two\t2\n")


@pytest.mark.parametrize("command", ["data", "eval", "train"])
def test_an_error_names_the_flags_as_they_are_typed(command, capsys):
    assert main([command, "labels.csv"]) == 1
    error = capsys.readouterr().err
    assert re.search("--prompt-column NAME.*--prompt-template TEXT.*--columns NAMES", error)
    assert "=" not in error


def test_a_warning_names_the_flag_and_stays_out_of_standard_output(capsys):
    Path("polish.csv").write_bytes("prompt\npięć\nsześć\n".encode("cp1250"))
    assert main(["data", "polish.csv"]) == 0
    out, error = capsys.readouterr()
    assert len([json.loads(line) for line in out.splitlines()]) == 2
    assert re.fullmatch(r"warning: polish.csv: .*--encoding NAME.*\n", error)


@pytest.mark.parametrize("names", [["question", "answer"], ["question,answer"]])
def test_columns_name_a_table_with_no_header(names, capsys):
    assert main(["data", "bare.tsv", "--columns", *names]) == 0
    row = json.loads(capsys.readouterr().out)
    assert row == {"messages": [{"role": "user", "content": "One, two"}], "answer": "2"}


def test_the_first_prompt_is_shown_as_the_model_will_see_it(capsys):
    tokenizer = tiny_tokenizer(CHATML)
    tokenizer.save_pretrained("model")  # The folder has no weights.
    flags = ["--model", "model", "--system", "Be brief", "--prompt-template", "Mood of: {text}"]
    assert main(["data", "labels.csv", *flags]) == 0
    messages = [
        {"role": "system", "content": "Be brief"},
        {"role": "user", "content": "Mood of: Good"},
    ]
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    length = len(tokenizer.encode(text))
    out = capsys.readouterr().out
    assert f"---\n{text}\n---\nIts answer      'positive'\n" in out
    assert "Columns used    text, label\nColumns unused  id\n" in out
    assert f"2 prompts of {length} to {length + 4} tokens" in out


def test_a_prefill_from_a_file_is_shown(capsys):
    tiny_tokenizer(CHATML).save_pretrained("model")
    chat = [{"role": "user", "content": "2 + 2?"}, {"role": "assistant", "content": "Sum:"}]
    Path("started.jsonl").write_text(json.dumps({"prompt": chat, "answer": 4}))
    assert main(["data", "started.jsonl", "--model", "model"]) == 0
    assert "assistant\nSum:\n---" in capsys.readouterr().out


def test_a_model_with_no_template_is_shown_the_bare_text(capsys):
    tiny_tokenizer(None).save_pretrained("base")
    assert main(["data", "labels.csv", "--model", "base", "--prompt-column", "text"]) == 0
    assert "---\nGood\n---" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"), [(["--system", "Hi"], "Add --model"), (["--model", "."], "no tokenizer")]
)
def test_a_preview_that_cannot_be_made_is_explained(flags, message, capsys):
    assert main(["data", "labels.csv", "--prompt-column", "text", *flags]) == 1
    assert message in capsys.readouterr().err
