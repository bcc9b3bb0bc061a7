import datetime
import gzip
import json
import re
import warnings
import zipfile

import openpyxl
import pyarrow as pa
import pytest
from pyarrow import parquet

from workbench.data.prompts import MAX_ROW_SIZE, load_prompts


def user(content):
    return {"role": "user", "content": content}


ROWS = [
    {"messages": [user("Café price, in €?")], "answer": "007"},
    {"messages": [user('Say "half";\nthen stop')], "answer": "1/2"},
]
CSV = 'prompt,answer\n"Café price, in €?",007\n"Say ""half"";\nthen stop",1/2\n'
RECORDS = [{"prompt": row["messages"][0]["content"], "answer": row["answer"]} for row in ROWS]
COLUMNS = {name: [record[name] for record in RECORDS] for name in RECORDS[0]}
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


@pytest.fixture
def load(tmp_path):
    def load(name, content, **options):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_prompts(path, **options)

    return load


def workbook(path, rows, formats=()):
    book = openpyxl.Workbook()
    book.active.append(["Notes on the next sheet"])
    sheet = book.create_sheet()
    for row in rows:
        sheet.append(row)
    for cell, style in dict(formats).items():
        sheet[cell].number_format = style
    book.save(path)
    return path


@pytest.mark.filterwarnings("ignore:.*not Unicode")
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-16-le", "utf-32", "cp1252"]
)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(("name", "text"), [("a.csv", CSV), ("a.jsonl", JSONL)])
def test_encodings_and_line_ends_give_the_same_rows(load, name, text, newline, encoding):
    assert load(name, text.replace("\n", newline).encode(encoding)) == ROWS


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'Question;ANSWER\nCafé price, in €?;007\n"Say ""half"";\nthen stop";1/2'),
        ("a.tsv", 'problem\ttarget\nCafé price, in €?\t007\n"Say ""half"";\nthen stop"\t1/2\n'),
        ("a.csv", "Question\nMade in May, by us\n,\n\n" + CSV + "\n,\n"),
        ("a.csv", "sep=,\n" + CSV + "prompt,answer\n"),
        (
            "a.csv",
            ' prompt , solution ,\n "Café price, in €?" , 007 ,\n"Say ""half"";\nthen stop ",1/2,',
        ),
        ("a.json", json.dumps(RECORDS, indent=2)),
        ("a.json", json.dumps({"version": 1, "data": RECORDS})),
        ("a.json", json.dumps(COLUMNS)),
        ("a.json", json.dumps({name: dict(enumerate(column)) for name, column in COLUMNS.items()})),
        ("a.json", JSONL),
        ("a.jsonl", f"```json\n{JSONL}```\n"),
        ("a.jsonl", "\n" + JSONL.replace("}\n", "}\n \n{}\n")),
        ("a.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)),
    ],
)
@pytest.mark.filterwarnings("ignore:.*(is the header|looks like a row)")
def test_files_as_people_save_them_give_the_same_rows(load, name, content):
    assert load(name, content) == ROWS


def test_json_columns_of_unequal_length_are_refused(load):
    with pytest.raises(ValueError, match="'prompt' and 'answer' hold different rows"):
        load("a.json", json.dumps(COLUMNS | {"answer": ["007"]}))


def test_every_kind_of_source_gives_the_same_rows(tmp_path):
    import datasets
    import pandas as pd

    dataset = datasets.Dataset.from_list(RECORDS)
    parquet.write_table(pa.Table.from_pylist(RECORDS), tmp_path / "a.parquet")
    dataset.save_to_disk(tmp_path / "saved")
    cells = [["Quiz"], [], [None, "Prompt ", "Answer"], *([None, *r.values()] for r in RECORDS)]
    for source in [
        RECORDS,
        ROWS,
        iter(RECORDS),
        dataset,
        datasets.DatasetDict(train=dataset),
        pd.DataFrame(RECORDS),
        tmp_path / "a.parquet",
        str(tmp_path / "saved"),
        workbook(tmp_path / "a.xlsx", cells),
    ]:
        assert load_prompts(source) == ROWS


def test_a_hub_name_carries_its_configuration_and_split(monkeypatch):
    import datasets

    def load_dataset(name, config, split):
        if (name, config, split) != ("owner/sums", "main", "test"):
            raise FileNotFoundError(name)
        return datasets.Dataset.from_list(RECORDS)

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert load_prompts("owner/sums:main@test") == ROWS
    assert load_prompts("owner/sums", config="main", split="test") == ROWS
    with pytest.raises(FileNotFoundError, match="owner/other is not a file, and did not load"):
        load_prompts("owner/other")


def test_answers_of_mixed_types_become_text(load):
    answers = ["18", "1.50", '"007"', "true", "null", "NaN", "0", "[1, 2]", '" "']
    rows = load("a.jsonl", "".join(f'{{"prompt": "?", "answer": {a}}}\n' for a in answers))
    expected = ["18", "1.50", "007", "true", None, None, "0", "[1, 2]", None]
    assert [row["answer"] for row in rows] == expected


def test_a_workbook_gives_answers_as_they_were_typed(tmp_path):
    values = [7, 0.5, 0.25, 18.0, datetime.date(2024, 1, 2), datetime.time(3, 30)]
    formats = {"B2": "000", "B3": "# ?/?", "B4": "0%", "B7": "h:mm"}
    path = workbook(
        tmp_path / "a.xlsx", [["prompt", "answer"], *(["?", v] for v in values)], formats
    )
    answers = [row["answer"] for row in load_prompts(path)]
    assert answers == ["007", "1/2", "25%", "18", "2024-01-02", "03:30"]


def test_a_fraction_that_excel_made_a_date_is_refused(tmp_path):
    cells = [["prompt", "answer"], ["?", datetime.date(2024, 1, 2)]]
    with pytest.raises(ValueError, match=r"cell B2 .* Text"):
        load_prompts(workbook(tmp_path / "a.xlsx", cells, {"B2": "d-mmm"}))


def test_other_columns_are_kept_in_every_row():
    rows = load_prompts([{"problem": "a", "answer": 1, "solution": "So 1", "level": 3}, "b"])
    assert rows == [
        {"messages": [user("a")], "answer": "1", "solution": "So 1", "level": 3},
        {"messages": [user("b")], "answer": None, "solution": None, "level": None},
    ]


def test_columns_can_be_named(load):
    rows = load(
        "a.csv", "Ask,Gold,answer\nWhy?,3,long\n", prompt_column="ask", answer_column="Gold"
    )
    assert rows == [{"messages": [user("Why?")], "answer": "3", "original_answer": "long"}]
    with pytest.raises(ValueError, match="no answers in a column 'gold'"):
        load_prompts(RECORDS, answer_column="gold")


def test_a_final_assistant_message_is_the_answer_and_not_part_of_the_prompt(load):
    earlier = [user("1 + 1?"), {"role": "assistant", "content": "2"}, user("2 + 3?")]
    openai = [*earlier, {"role": "assistant", "content": [{"type": "text", "text": "5"}]}]
    turns = [("human", "1 + 1?"), ("gpt", "2"), ("human", "2 + 3?"), ("gpt", "5")]
    sharegpt = [{"from": speaker, "value": text} for speaker, text in turns]
    expected = [{"messages": earlier, "answer": "5"}]
    assert load_prompts([{"messages": openai}]) == expected
    assert load_prompts([{"conversations": sharegpt}]) == expected
    assert load("a.jsonl", json.dumps(openai)) == expected
    assert load("a.csv", f'messages\n"{sharegpt}"') == expected
    with pytest.warns(UserWarning, match="'5', is read as a whole reply, and is left out"):
        rows = load_prompts([{"messages": openai, "answer": "five"}])
    assert rows == [{**expected[0], "answer": "five"}]
    assert len(openai) == 4


def test_arrow_does_not_merge_the_keys_of_tool_arguments(tmp_path, load):
    import datasets

    def record(arguments):
        call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
        asked = {"role": "assistant", "content": "", "tool_calls": [call]}
        return {"messages": [user("?"), asked, {"role": "tool", "content": "1"}], "answer": "1"}

    records = [record({"x": 1}), record({"city": "Oslo"})]
    parquet.write_table(pa.Table.from_pylist(records), tmp_path / "a.parquet")
    assert load_prompts(tmp_path / "a.parquet") == records
    assert load_prompts(datasets.Dataset.from_list(records)) == records
    assert load("a.jsonl", "\n".join(map(json.dumps, records))) == records


def test_quotes_and_commas_that_are_not_syntax_stay(load):
    assert load("a.tsv", 'prompt\tanswer\n"Hi" she said\t1')[0]["messages"] == [
        user('"Hi" she said')
    ]
    assert load("a.csv", "prompt\nSort 3, 1, 2")[0]["messages"] == [user("Sort 3, 1, 2")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", "", "a.jsonl is empty"),
        ("a.csv", "prompt,answer\n", "is empty"),
        ("a.jsonl", JSONL + '\n{"prompt": "cut",\n' + JSONL, "line 4 is not valid JSON"),
        ("a.jsonl", JSONL + '{"answer": 1}', r"line 3 has no prompt.*\['answer'\]"),
        ("a.jsonl", '{"prompt": "a", "prompt": "b"}', "line 1 .*'prompt' occurs twice"),
        ("a.jsonl", '{"prompt": "a", "question": "b"}', "line 1 .*prompt_column"),
        ("a.jsonl", '{"messages": [{"role": "cat", "content": "a"}]}', "line 1 .*no known role"),
        ("a.jsonl", '{"messages": [{"role": "assistant", "content": "a"}]}', "no user message"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": [{"image": 1}]}]}', "not text"),
        ("a.json", '[\n{"prompt": "a"},\n{"prompt": " ", "answer": 1}]', "line 3 has no prompt"),
        ("a.json", '[\n{"prompt": "a"},\n', "cut off"),
        ("a.csv", CSV + "Sort 3, 1,2\n", "line 5 has 3 cells"),
        ("a.csv", CSV + "Total: 2 rows\n", "line 5 has 1 cells"),
        ("a.csv", 'prompt,answer\n"open,1\nb,2\n"c, d",3\n', "line 2 opens a quote"),
        ("a.csv", "prompt,answer,answer\na,1,2\n", "two columns named 'answer'"),
        ("a.csv", "ask,gold\na,1\n", "'ask,gold'.*prompt_column"),
        ("a.csv", b"prompt\n\x81\x8d\n", "line 2 is not valid .*encoding="),
        ("a.csv.gz", gzip.compress(CSV.encode(), mtime=0)[:-9], "damaged"),
        ("a.xlsx", "prompt\na", "not an xlsx"),
        ("a.parquet", "PAR1 cut", "not a whole Parquet"),
        pytest.param(
            "a.csv", "prompt\n" + "a" * (MAX_ROW_SIZE + 1), "line 2 holds more", id="long"
        ),
        pytest.param(
            "a.jsonl", '{"prompt": "a", "x": ' + "[" * 40 + "]" * 40 + "}", "32 deep", id="deep"
        ),
        pytest.param("a.jsonl", JSONL + '{"x": ' + "[" * 100_000, "line 3 is nested", id="deeper"),
    ],
)
def test_a_bad_file_is_refused_with_its_line_and_cause(load, name, content, message):
    with pytest.raises(ValueError, match=message):
        load(name, content)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Ile to pięć plus dwa?", "cp1250"),
        ("Beş artı iki kaç eder?", "cp1254"),
        ("Café à Paris", "mac_roman"),
        ("Привет", "cp1251"),
    ],
)
def test_a_file_that_is_not_unicode_is_told_with_a_line_to_check(load, text, encoding):
    data = f"prompt\nHi\n{text}\n".encode(encoding)
    with pytest.warns(UserWarning, match="Windows-1252.*line 3.*encoding=") as caught:
        load("a.csv", data)
    assert repr(text.encode(encoding).decode("cp1252")) in str(caught[0].message)
    with warnings.catch_warnings(action="error"):
        assert load("a.csv", data, encoding=encoding)[1]["messages"] == [user(text)]


def test_a_byte_far_into_a_file_decides_its_encoding(load):
    text = "prompt\n" + ("a" * 999 + "\n") * 300 + "Café"
    assert load("a.csv", text)[-1]["messages"] == [user("Café")]
    with pytest.warns(UserWarning, match="line 302"):
        assert load("a.csv", text.encode("cp1252"))[-1]["messages"] == [user("Café")]


def test_an_unknown_encoding_is_named(load):
    with pytest.raises(LookupError, match="no encoding 'polish'"):
        load("a.csv", CSV, encoding="polish")


@pytest.mark.parametrize("title", ["Question bank", "Question,bank", "Question", "Input, by us"])
def test_a_title_is_skipped_and_told(load, title):
    with pytest.warns(UserWarning, match="line 2 is the header"):
        assert load("a.csv", f"{title}\n{CSV}") == ROWS


def test_a_title_that_cannot_be_told_from_the_header_is_told(load):
    with pytest.warns(UserWarning, match="line 2 looks like a header"):
        load("a.csv", "Question\nprompt\nHi\n")


@pytest.mark.filterwarnings("error")
def test_a_prompt_with_commas_is_not_taken_for_the_header(load):
    prompts = ["Spell these: cat, question, dog", "Sort 3, 1, 2"]
    rows = load("a.csv", "\n".join(["prompt", *prompts]))
    assert [row["messages"] for row in rows] == [[user(prompt)] for prompt in prompts]


@pytest.mark.parametrize("delimiter", "\t,")
def test_rows_that_a_stray_quote_merges_are_told(load, delimiter):
    text = 'prompt|answer\n"Hi, she said|1\nTwo|2\nA pipe of 5"|3\n'.replace("|", delimiter)
    with pytest.warns(UserWarning, match="lines 2 to 4 one row"):
        load("a.txt", text)


def test_a_formula_with_no_saved_value_is_told(tmp_path):
    path = workbook(tmp_path / "a.xlsx", [["prompt", "answer"], ["a", 1], ["b", "=1+1"]])
    with pytest.warns(UserWarning, match="cell B3 have no saved value"):
        assert [row["answer"] for row in load_prompts(path)] == ["1", None]
    with zipfile.ZipFile(path) as plain, zipfile.ZipFile(tmp_path / "b.xlsx", "w") as saved:
        for name in plain.namelist():
            saved.writestr(name, re.sub(rb"<v ?/>|<v></v>", b"<v>2</v>", plain.read(name)))
    with warnings.catch_warnings(action="error"):
        assert [row["answer"] for row in load_prompts(tmp_path / "b.xlsx")] == ["1", "2"]


@pytest.mark.filterwarnings("error")
def test_a_table_with_no_header_is_read_with_columns(load, tmp_path):
    names = ["prompt", "answer"]
    assert load("a.csv", CSV.partition("\n")[2], columns=names) == ROWS
    cells = [list(record.values()) for record in RECORDS]
    book = openpyxl.Workbook()
    for row in cells:
        book.active.append(row)
    book.save(tmp_path / "a.xlsx")
    assert load_prompts(tmp_path / "a.xlsx", columns=names) == ROWS
    assert load("a.tsv", "Uno, dos\t2\n", columns=names) == [
        {"messages": [user("Uno, dos")], "answer": "2"}
    ]
    assert load("a.txt", "Uno, dos\n", columns=["prompt"])[0]["messages"] == [user("Uno, dos")]
    with pytest.raises(ValueError, match="no header, pass columns=NAMES"):
        load("a.tsv", "Uno, dos\t2\n")
    with pytest.raises(ValueError, match="one cell for each name"):
        load("a.csv", "a,b,c\n", columns=names)


def test_a_missing_file_is_not_taken_for_a_hub_name():
    with pytest.raises(FileNotFoundError, match=r"no file data.train\.jsonl"):
        load_prompts("data/train.jsonl")
