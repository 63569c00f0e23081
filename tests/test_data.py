"""Data in the shapes and formats that people have. Every record here is made up."""

import gzip
import json
import logging
import random
import re

import datasets
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvmeld_adapters.data.choices import find_choice
from kvmeld_adapters.data.derangement import derangement
from kvmeld_adapters.data.load import load_rows
from kvmeld_adapters.data.record import Record, UnusableError
from kvmeld_adapters.data.row import Paragraph, Row
from kvmeld_adapters.data.shapes import to_row
from kvmeld_adapters.data.wording import Wording, pose
from kvmeld_adapters.errors import InputError
from kvmeld_adapters.training.recipe import load_recipe
from support import user, write_rows

CHAT = Row("chat", "Hi", ("Hello",))
CHOICE = Row("choice", "Q", ("y",), choices=("x", "y", "z"), correct=1)
SWAPPED = Row("choice", "Q", ("A",), choices=("B", "A"), correct=1)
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
    *(
        ({"question": "Q", "answer": "B"} | dict(zip(names, XYZ, strict=True)), CHOICE)
        for names in (
            ("option_a", "option_b", "option_c"),
            ("Choice A", "Choice B", "Choice C"),
            ("option1", "option2", "option3"),
        )
    ),
    ({"question": "Q", "choice_1": "x", "choice_2": "y", "choice_3": "z", "answer": 2}, CHOICE),
    (
        {"question": "Q", "option_a": "", "option_b": "", "answer": "y"},
        Row("question", "Q", ("y",)),
    ),
    (
        {"passage": "P", "question": "Q", "choices": XYZ, "answer": "B"},
        CHOICE._replace(question="P\n\nQ"),
    ),
    *(
        ({"question": "Q", "choices": ["B", "A"]} | answer, SWAPPED)
        for answer in ({"answer": "(B)"}, {"answerKey": "B"})
    ),
    (
        {"question": "Q", "choices": ["CO", "Co"], "answer": "Co"},
        SWAPPED._replace(answers=("Co",), choices=("CO", "Co")),
    ),
    ({"prompt": "H", "input": "i", "completion": "Hello"}, CHAT._replace(question="H\n\ni")),
    ({"instruction": "", "input": "Hi", "output": "Hello"}, CHAT),
    ({"instruction": "Hi", "prompt": "### Task: Hi", "output": "Hello"}, CHAT),
    ({"instruction": "I", "question": "Q", "answer": "y"}, Row("question", "I\n\nQ", ("y",))),
    (
        {"system": "S", "prompt": "Hi", "completion": "Hello"},
        CHAT._replace(history=({"role": "system", "content": "S"},)),
    ),
    *(
        ({"prompt": "Hi", "completion": text}, CHAT._replace(answers=(text,)))
        for text in ("    pass", "\ta = 1\nb = 2", "Pack:\n#### Tools\nrope, tent", "So\n#### 1,5")
    ),
    (
        {"question": "Q", "solution": "So 1 <<2, and 8>> 1.", "answer": "(4, 4)"},
        Row("math", "Q", ("(4, 4)",), solution="So 1 <<2, and 8>> 1."),
    ),
    (
        {"question": "Q", "answer": "y", "evidence": [{"text": "P", "gold": "false"}]},
        PASSAGE._replace(evidence=(Paragraph("P", gold=False),)),
    ),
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
        ("a.csv", "question,a,b,answer\nQ,B,O,B", r"line 2: .*both a letter.*\(A\) or \(B\)"),
        ("a.jsonl", '{"question": "Q", "choices": [1, 2], "answer": 1}', "both an index"),
        ("a.jsonl", '{"question": "Q", "answer": "y", "answer": "z"}', "line 1: .*named answer"),
        ("a.jsonl", '{"question": "Q", "answer": "y", "Answer": "z"}', "line 1: .*named answer"),
        ("a.tsv", 'question\tanswer\n"Q\ty\nA 9"\tz', "line 2: lines 2 to 3 could be one row"),
        ("a.tsv", 'question\tanswer\n"Q, Q"\ty\nQ\t"cut\nshort', "line 3: unexpected end"),
        ("a.csv", "question,reply\nQ,y", "no answer; its fields are question, reply"),
        ("a.csv", "question,a,b,answer\nQ,x,y,1", "line 2: .*must be A, B or"),
        ("a.csv", "question,answers\nQ,['x' 'y']", "printed NumPy array"),
        ("a.csv", "question,answer\nQ,é".encode("cp1252"), "not UTF-8"),
        ("a.csv", "question,answer\nQ,\n", "no usable rows; skipped 1 with no answer"),
        ("a.csv", "", "no usable rows"),
        ("a.jsonl.gz", gzip.compress(GOOD.encode())[:-9], "cannot read"),
        ("a.parquet", "not one", "cannot read"),
        ("a.xlsx", "", "must end in .jsonl"),
    ],
)
def test_a_bad_file_or_row_is_named(tmp_path, name, content, reason):
    with pytest.raises(InputError, match=reason):
        load(tmp_path, name, content)


@pytest.mark.parametrize(
    ("name", "content", "pairs"),
    [
        ("a.tsv", 'question\tanswer\n"Pi" is?\t3\n', [('"Pi" is?', "3")]),
        ("a.tsv", 'question\tanswer\n"Pi"\t"3\nQ\ty\n', [('"Pi"', '"3'), ("Q", "y")]),
        ("a.tsv", 'question\tanswer\r\n"No, no" said?\ty\r\n', [('"No, no" said?', "y")]),
        ("a.tsv", '"question"\t"answer"\n"Q"\t"y"\n', [("Q", "y")]),
        ("a.csv", 'question, answer\n  Q , "y, z"\n', [("Q", "y, z")]),
        ("a.csv", "question,answer\nQ,y\nquestion,answer\nR,z\n", [("Q", "y"), ("R", "z")]),
        ("a.jsonl", '{"question": "Q", "answer": 3.10}', [("Q", "3.10")]),
    ],
)
def test_a_file_as_people_type_it(tmp_path, name, content, pairs):
    assert [(row.question, *row.answers) for row in load(tmp_path, name, content)] == pairs


@pytest.fixture
def report(caplog, monkeypatch):
    """What the reader logs."""
    logger = logging.getLogger("kvmeld_adapters.data")
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    monkeypatch.setattr(logger, "propagate", False)
    caplog.set_level(logging.INFO, logger.name)
    return caplog


def test_what_is_skipped_changed_or_unused_is_reported_once(tmp_path, report):
    named = [ANSWERED[0] | {"name": "Ann"}, ANSWERED[1], *user("And?")]
    records = [{"id": n, "blank": "", "messages": named} for n in range(2)]
    records += [{"question": "Q", "hint": "H"}, {"question": "Q", "answer": "<<1+1=2>>\n#### 2"}]
    load(tmp_path, "a.json", json.dumps({"version": 1, "data": records}))
    load(tmp_path, "a.csv", "My sheet\nquestion,answer,\nQ,y,checked")
    assert [message.partition(": ")[2] for message in report.messages] == [
        "3 rows; skipped 1 with no answer; 1 with calculator annotations removed; "
        "2 with the turns after the last answer dropped; "
        "fields not used: version, id, messages.name",
        "skipped the lines above the header, which is line 2",
        "1 rows; fields not used: column 3",
    ]


AWKWARD = [
    *("{}", "{}, and 1,200", '"{}" is', '"{}', '{} 5"', "{}; or", "[1] {} [2]", "{} <<b>>", "é {}"),
    *("    {}\n    pass", "{}\n\nmore", "{}\n#### Steps\none, two", "{}\n#### 3 things, or 4"),
]
LAYOUTS = [
    ("question", "answer"),
    ("question", "answer", "context"),
    ("question", "answer", "solution"),
    ("prompt", "completion"),
    ("instruction", "output"),
    ("question", "A", "B", "C"),
    ("question", "option_a", "option_b"),
]
EXTRAS = ["system", "instruction", "prompt", "query", "input", "context", "passage", "title"]
EXTRAS += ["response", "solution", "hint", "E"]


def test_no_text_is_lost_or_changed_without_a_report(tmp_path, report):
    """Each field is in a prompt or an answer exactly as written, or else is named as unused."""
    rng = random.Random(0)
    wordings = load_recipe("quick", dict.fromkeys(("sharer", "receiver", "data"), "x")).wording
    for _ in range(400):
        names = dict.fromkeys([*(layout := rng.choice(LAYOUTS)), *rng.sample(EXTRAS, k=2)])
        records = [
            {name: rng.choice(AWKWARD).format(f"<{name} {n}>") for name in names} for n in range(2)
        ]
        key = {"answer": "B"} if layout[1] in ("A", "option_a") else {}
        frame = pd.DataFrame([record | key for record in records])
        name, separator = rng.choice([("a.jsonl", ""), ("a.csv", ","), ("a.tsv", "\t")])
        if separator:
            content = frame.to_csv(index=False, sep=separator)
        else:
            content = frame.to_json(orient="records", lines=True)
        report.clear()
        rows = load(tmp_path, name, content)
        unused = re.findall(r"\w+", report.messages[-1].partition("fields not used:")[2])
        assert not {*unused} & {"system", "question", "instruction", "prompt", "input", "answer"}
        for record, row in zip(records, rows, strict=True):
            posed = pose(row, rng.choice(wordings[row.kind]), "both", 0)
            read = [message["content"] for message in posed.messages]
            read += [*row.answers, row.solution, *(paragraph.title for paragraph in row.evidence)]
            for field, text in record.items():
                assert any(text in each for each in read) != (field.lower() in unused), content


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
        row = to_row(Record({key.strip().lower(): v for key, v in shape[0].items()} | damage))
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
