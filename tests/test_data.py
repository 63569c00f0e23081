"""Data in the shapes and formats that people have. Every record here is made up."""

import gzip
import json

import datasets
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvmeld_adapters.data.choices import find_choice
from kvmeld_adapters.data.derangement import derangement
from kvmeld_adapters.data.load import load_rows
from kvmeld_adapters.data.row import Paragraph, Row
from kvmeld_adapters.data.shapes import UnusableError, to_row
from kvmeld_adapters.data.wording import Wording, pose
from kvmeld_adapters.errors import InputError
from support import user, write_rows

CHAT = Row("chat", "Hi", ("Hello",))
CHOICE = Row("choice", "Q", ("y",), choices=("x", "y", "z"), correct=1)
PASSAGE = Row("evidence", "Q", ("y",), evidence=(Paragraph("P", "T"),))
HOPS = PASSAGE._replace(evidence=(Paragraph("a b", "T", True), Paragraph("c", "U", False)))
MATH = Row("math", "Q", ("1200",), solution="So 1,200.")
XYZ, ANSWERED = ["x", "y", "z"], [*user("Hi"), {"role": "assistant", "content": "Hello"}]
TURNS = [{"from": f, "value": v} for f, v in (("system", ""), ("human", "Hi"), ("gpt", "Hello"))]
SHAPES = [
    ({"messages": ANSWERED}, CHAT),
    ({"messages": [*user([{"type": "text", "text": "Hi"}]), ANSWERED[1], *user("?")]}, CHAT),
    ({"conversations": TURNS, "tools": "[]"}, CHAT),
    ({"instruction": "Hi", "input": "", "output": "Hello"}, CHAT),
    ({"instruction": "H", "context": "i", "response": "Hello"}, CHAT._replace(question="H\n\ni")),
    ({"question": "Q", "choices": XYZ, "answer": 1}, CHOICE),
    (
        {"question": "Q", "choices": {"text": XYZ, "label": ["1", "2", "3"]}, "answerKey": "2"},
        CHOICE,
    ),
    ({"question_stem": "Q", "choices": {"text": XYZ, "label": [*"ABC"]}, "answerKey": "B"}, CHOICE),
    ({"question": "Q", "A": "x", "B": "y", "C": "z", "D": "", "answer": "b"}, CHOICE),
    ({"question": "Q", "options": XYZ, "answer": "y"}, CHOICE),
    *(
        (
            {
                "question": "Q",
                "choices": XYZ,
                "answer": 0,
                "error_type": "wrong_groundtruth",
                "correct_answer": fix,
            },
            CHOICE,
        )
        for fix in ("1", "B", "y")
    ),
    ({"question": "Q", "title": "T", "context": "P", "answers": {"text": ["y", "y"]}}, PASSAGE),
    (
        {"question": "Q", "answer": "y", "supporting_facts": [["T", 0]]}
        | {"context": [["T", ["a", " b"]], ["U", ["c"]]]},
        HOPS,
    ),
    (
        {"question": "Q", "answer": "y", "supporting_facts": {"title": ["T"], "sent_id": [0]}}
        | {"context": {"title": ["T", "U"], "sentences": [["a", " b"], ["c"]]}},
        HOPS,
    ),
    ({"question": "Q", "answer": "So <<2*600=1200>>1,200.\n#### 1,200"}, MATH),
    ({"question": "Q", "solution": "So 1,200.", "answer": 1200}, MATH),
    ({" Question ": "Q?", "ANSWER": 0}, Row("question", "Q?", ("0",))),
    ({"question": "[1] is 'a' 'b'?", "answer": "NA"}, Row("question", "[1] is 'a' 'b'?", ("NA",))),
]


def load(tmp_path, name, content):
    (path := tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return load_rows(str(path))


@pytest.mark.parametrize(("record", "row"), SHAPES)
def test_each_shape_in_each_format(tmp_path, record, row):
    line, frame = json.dumps(record), pd.DataFrame([record] * 2)
    saved = {
        "a.jsonl": f"\ufeff\r\n{line}\r\n\r\n{line}",
        "a.JSONL.gz": gzip.compress(f"{line}\n{line}\n".encode()),
        "lines.json": f"{line}\n{line}\n",
        "array.jsonl": json.dumps([record] * 2, indent=2),
        "joined.json": json.dumps(record, indent=2) * 2,
        "wrapped.json": json.dumps({"version": 1, "data": [record] * 2}),
        "a.csv": frame.to_csv(),
        "excel.csv": "\ufeff"
        + frame.to_csv(sep=";", index=False, lineterminator="\r\n")
        + ";" * (len(record) - 1)
        + "\r\n",
        "a.tsv": "My questions, 2026\n\n" + frame.to_csv(sep="\t", index=False),
    }
    if not isinstance(record.get("context"), list) and "?" not in str(record.get("messages")):
        saved["a.parquet"] = frame.to_parquet()  # whose columns hold one type each
    for name, content in saved.items():
        assert load(tmp_path, name, content) == [row] * 2, name


def test_the_authors_own_squad_and_arc_files(tmp_path):
    asked = {"question": "Q", "answers": [{"text": "y", "answer_start": 0}]}
    article = {
        "title": "T",
        "paragraphs": [{"context": "P", "qas": [asked, asked | {"answers": []}]}],
    }
    assert load(tmp_path, "squad.json", json.dumps({"data": [article]})) == [PASSAGE]
    choices = [{"text": text, "label": label} for text, label in zip(XYZ, "ABC", strict=True)]
    record = {"question": {"stem": "Q", "choices": choices}, "answerKey": "B"}
    assert load(tmp_path, "arc.jsonl", json.dumps(record)) == [CHOICE]


GOOD = '{"question": "Q", "answer": "y"}'


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("a.jsonl", f'{GOOD}\n\n{{"question": \n{GOOD}', "a.jsonl, line 3: invalid JSON"),
        ("a.json", f'[\n{GOOD},\n\n {{"text":\n "x"}}]', "a.json, line 4: a row needs messages"),
        ("a.json", f"[\n{GOOD},\n{{'a'}}]", "line 3: invalid JSON"),
        ("a.json", f"[{GOOD},", "cut short"),
        ("a.jsonl", f"{GOOD}\n7", "line 2: a row must be an object"),
        ("a.jsonl", '{"question": "\\ud800", "answer": "y"}', "line 1: .*surrogate"),
        ("a.jsonl", '{"messages": [{"role": "alien", "content": "x"}]}', "line 1: .*'alien'"),
        ("a.jsonl", '{"question": "Q", "choices": ["x", "y"], "answer": 2}', "index from 0"),
        ("a.csv", 'question,answer\n"two\nlines",y\nwhy, then,y\n', "a.csv, line 4: 3 cells"),
        ("a.csv", 'question,answer\nQ,"y\nQ,y\n', "line 2: unexpected end"),
        ("a.csv", "question,answer,Answer\nQ,y,z", "two columns are named answer"),
        ("a.csv", 'question,choices,answer\nQ,"[1, 2, 3]",1', "line 2: .*both an index"),
        ("a.csv", "question,a,b,answer\nQ,x,y,1", "line 2: .*must be A, B or"),
        ("a.csv", "question,answers\nQ,['x' 'y']", "printed NumPy array"),
        ("a.csv", "question,answer\nQ,é".encode("cp1252"), "not UTF-8"),
        ("a.csv", "question,answer\nQ,\n", "no usable rows; passed over 1 with no answer"),
        ("a.csv", "", "no usable rows"),
        ("a.jsonl.gz", gzip.compress(GOOD.encode())[:-9], "cannot read"),
        ("a.parquet", "not one", "cannot read"),
        ("a.xlsx", "", "must end in .jsonl"),
    ],
)
def test_a_bad_file_or_row_is_named(tmp_path, name, content, reason):
    with pytest.raises(InputError, match=reason):
        load(tmp_path, name, content)


def test_a_dataset_by_its_hub_name(tmp_path, monkeypatch):
    """The library reads a folder as it reads a repository."""
    (folder := tmp_path / "remote").mkdir()
    cards = [f"- config_name: {c}\n  data_files: [{{split: test, path: {c}.jsonl}}]" for c in "ab"]
    (folder / "README.md").write_text("---\nconfigs:\n" + "\n".join(cards) + "\n---\n")
    for config in "ab":
        write_rows(folder / f"{config}.jsonl", [{"question": config, "answer": "y"}])
    for name in ("load_dataset", "get_dataset_config_names"):

        def redirected(repo, *arguments, real=getattr(datasets, name), **options):  # noqa: B008
            return real({"owner/set": str(folder)}[repo], *arguments, **options)

        monkeypatch.setattr(datasets, name, redirected)
    assert [row.question for row in load_rows("owner/set:b:test")] == ["b"]
    assert [row.question for row in load_rows("owner/set:*:test")] == ["a", "b"]
    with pytest.raises(InputError, match="Hub did not give it"):
        load_rows("owner/set:a:train")
    with pytest.raises(InputError, match="cannot read"):
        load_rows("owner/typo.jsonl")


NAMES = st.sampled_from(
    sorted({key.lower() for record, _ in SHAPES for key in record} | {"text", "role"})
)
VALUES = st.recursive(
    st.none()
    | st.integers(-1, 3)
    | st.sampled_from(["", "x", "A", "user", "[]", "['x']", "{'a': 1}"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.sampled_from(SHAPES), st.dictionaries(NAMES, VALUES, max_size=2))
def test_any_record_gives_a_row_or_a_reason(shape, damage):
    try:
        row = to_row({key.strip().lower(): value for key, value in shape[0].items()} | damage)
    except (ValueError, UnusableError) as error:
        assert str(error)
    else:
        assert row.question and all(isinstance(answer, str) for answer in row.answers)


def test_gold_evidence_is_split_and_braces_stay_text():
    evidence = tuple(
        Paragraph(text, gold=text != "noise") for text in ("{question}", "two", "noise")
    )
    posed = pose(PASSAGE._replace(question="{context}", evidence=evidence), Wording(), "split", 0)
    told = {posed.messages[0]["content"], posed.sharer_messages[0]["content"]}
    assert told == {"{question}\n\n{context}", "two\n\n{context}"}


@pytest.mark.parametrize(
    ("text", "choice"),
    [
        ("The correct answer is B.", 1),
        ("**Answer:** (C) ice", 2),
        ("A plant needs it, so the answer is option C", 2),
        ("A. water", 0),
        ("B", 1),
        ("A plant needs salt water.", 1),
        ("It is not water.\nAnswer: ice", 2),
        ("答案是B。", 1),
        ("I would go with C, I think", 2),
        ("The answer is D", None),
        ("A plant's answer is Bees", None),
    ],
)
def test_the_choice_that_a_text_names(text, choice):
    named = find_choice(text, ["water", "salt water", "ice"])
    assert (named and named.choice) == choice


@pytest.mark.parametrize("count", [2, 3, 50])
def test_a_derangement_is_a_bijection_with_no_fixed_point(count):
    donors = derangement(count, 1)
    assert sorted(donors) == [*range(count)] and all(i != d for i, d in enumerate(donors))
