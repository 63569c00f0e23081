"""Audits on the conformance models. Labels are set to what one condition answers."""

import json
import random

import pytest
import torch

from kvmeld.audit import cases
from kvmeld.audit.backend import Answer, Served
from kvmeld.audit.conditions import Conditions
from kvmeld.audit.metrics import grade
from kvmeld.audit.plan import CONDITIONS, AuditPlan
from kvmeld.audit.routing import calibrate
from kvmeld.audit.run import _examples
from kvmeld.audit.studies.fusion import effective_rank
from kvmeld.audit.summary import summarise
from kvmeld.bench import plain_audit
from kvmeld.events import RequestError
from kvmeld.methods.drafts import make_messages
from kvmeld.methods.service import Service
from kvmeld_adapters.checkpoints import native
from kvmeld_adapters.checkpoints.load import load_adapter
from kvmeld_adapters.data.row import Row
from kvmeld_adapters.errors import InputError
from kvmeld_adapters.yaml_files import RECIPES, load_settings
from support import WIDE, kvmeld, make_service, model, random_entry, write_rows
from trainer import FUSER, WORDS, make_rows

HTML = "<script>alert(1)</script> [bold] $\\frac$ {x}"


def questions(count, options=(4,)):
    rng = random.Random(0)
    return [
        {"question": f"{i} {' '.join(rng.choices(WORDS, k=i % 5 + 1))}", "answer": 0}
        | {"choices": rng.sample(WORDS, options[i % len(options)])}
        for i in range(count)
    ]


class Auditor:
    def __init__(self, folder):
        self.folder = folder

    def adapter(self, method, sharer="qwen2", change=None, **settings):
        path = self.folder / "made"
        random_entry(path, method, model(sharer), model("qwen3"), gate=2.0, **settings)
        adapter = load_adapter(str(path))
        if change:
            change(adapter)
        native.write(
            adapter, "# Mine\n\n## Audit\n\nOld.\n\n## Limits\n\nKept.\n", self.folder / "adapter"
        )

    def __call__(self, rows, *flags, out="out"):
        data = write_rows(self.folder / f"{out}.jsonl", rows)
        self.result = kvmeld(
            *("audit", self.folder / "adapter", "--data", data, "--out", self.folder / out),
            *("--dtype=float32", "--eager", "--engine=embedded", "--max-draft-tokens=6", *flags),
        )
        return json.loads((self.folder / out / "report.json").read_text())

    def rows(self, out="out"):
        paths = sorted((self.folder / out / "rows").iterdir())
        return [row for path in paths for row in json.loads(path.read_text())]

    def labelled_by(self, condition, count=40):
        rows = questions(count)
        self(rows, out="first")
        for row in self.rows("first"):
            rows[int(row["prompt"].split()[0])]["answer"] = row["conditions"][condition]["text"]
        return rows


@pytest.fixture
def audit(tmp_path):
    return Auditor(tmp_path)


def amplify(fuser):
    fuser.update_out.weight.mul_(10)


def ignore_the_sharer(fuser):
    amplify(fuser)
    fuser.input.weight[:, :, : fuser.config.sharer.kv_width] = 0


def test_it_finds_a_pairing_gain_and_writes_the_card(audit):
    audit.adapter("draft_kv")
    report = audit(audit.labelled_by("matched"), "--write-card", "--fail-under=10")
    (dataset,) = report["datasets"]
    assert list(dataset["scores"]) == list(CONDITIONS) and dataset["scores"]["matched"] == 100
    assert 0 < dataset["pairing_gain"]["low"] < dataset["pairing_gain"]["value"]
    assert report["verdict"] == "The receiver uses the message, and the pair beats both models."
    assert audit.result.exit_code == 0 and "Pairing gain" in audit.result.stdout
    card = (audit.folder / "adapter/README.md").read_text()
    assert "Old." not in card and "| Matched | 100.0 |" in card and card.endswith("Kept.\n")
    service = make_service([{"name": "m", "adapters": [{"path": str(audit.folder / "adapter")}]}])
    assert service.pairs["m"].audit.route_threshold == report["route"]["threshold"]


def test_scores_are_dropped_with_the_weights_that_they_were_of(audit):
    audit.adapter("draft_kv")
    audit(questions(3), "--write-card")
    entry = {"name": "m", "adapters": [{"path": str(audit.folder / "adapter")}]}
    assert make_service([entry]).pairs["m"].audit
    random_entry(audit.folder / "other", "draft_kv", model("qwen2"), model("qwen3"), gate=0.5)
    weights = "adapter_model.safetensors"
    (audit.folder / "other" / weights).replace(audit.folder / "adapter" / weights)
    assert make_service([entry]).pairs["m"].audit is None


def test_it_reports_copying_and_adds_the_split_test(audit, monkeypatch):
    audit.adapter("draft_kv", wide=WIDE)
    rows = [
        {"question": f"Which is {n}?", "answer": f"zq{n}", "context": f"It is zq{n}. An old bank."}
        for n in range(20)
    ]
    answer = Served.answer

    def copy_or_read(self, requests):
        """The pair repeats its draft, and the receiver alone repeats its prompt."""
        answers = answer(self, requests)
        for index, (request, control) in enumerate(requests):
            if request.method == "draft_kv":
                text = self.pair.sharer.tokenizer.decode(control.draft.ids)
                answers[index] = answers[index]._replace(text=text)
            elif request.method == "receiver_only":
                answers[index] = answers[index]._replace(text=request.messages[-1].content)
        return answers

    monkeypatch.setattr(Served, "answer", copy_or_read)
    report = audit(rows, "--write-card")
    whole, split = report["datasets"]
    assert whole["equal_to_draft"] == 100 and "by_holder" not in whole
    assert "100% of its answers are the draft" in report["verdict"]
    assert report["verdict"].endswith("On the split test, the pair does not beat both models.")
    alone = {who: part["scores"]["receiver_only"] for who, part in split["by_holder"].items()}
    assert split["name"].endswith("split test") and alone == {"sharer": 0, "receiver": 100}
    assert "the answer is held by | sharer |" in (audit.folder / "adapter/README.md").read_text()
    assert "Answer held by receiver" in (audit.folder / "out/report.html").read_text()


def test_a_draft_that_overflows_as_text_is_counted_and_not_scored(audit, monkeypatch):
    audit.adapter("draft_kv")
    rows, answer = audit.labelled_by("t2t", 6), Service.answer

    async def overflowing(self, request, *rest):
        if request.method == "t2t" and request.messages[0].content[0] in "01":
            raise RequestError("too long", "messages", "context_length_exceeded")
        await answer(self, request, *rest)

    monkeypatch.setattr(Service, "answer", overflowing)
    (dataset,) = audit(rows)["datasets"]
    assert (dataset["t2t_overflows"], dataset["scores"]["t2t"]) == (2, 100)
    assert "Too long as text" in audit.result.stdout


def test_rows_that_the_adapter_was_trained_on_are_skipped(audit, train):
    stage = FUSER["stages"]["only"] | {"updates": 1, "rows": 99, "held_out": 0}
    train("made", FUSER | {"stages": {"only": stage | {"kinds": {"choice": 1}}}})
    kvmeld("convert", audit.folder / "made", audit.folder / "adapter")
    taught = [row | {"question": row["question"].upper()} for row in make_rows()[70:75]]
    (dataset,) = audit(taught + questions(3))["datasets"]
    assert (dataset["rows"], dataset["passed_over"]["trained_on"]) == (3, 5)
    with pytest.raises(InputError, match="trained on every row"):
        audit(taught, out="again")


def test_a_block_that_was_cut_short_is_run_again(audit):
    audit.adapter("draft_kv")
    before = audit(questions(3))["datasets"][0]
    (block,) = (audit.folder / "out/rows").iterdir()
    block.write_bytes(block.read_bytes()[:99])
    assert audit(questions(3))["datasets"][0]["gold_loss"] == pytest.approx(before["gold_loss"])


def test_it_finds_none_for_an_adapter_that_ignores_its_sharer(audit):
    audit.adapter("c2c", change=ignore_the_sharer)
    report = audit(audit.labelled_by("matched"), "--fail-under=1")
    assert report["datasets"][0]["pairing_gain"] == {"value": 0, "low": 0, "high": 0}
    assert report["datasets"][0]["retained_accuracy"]["value"] == 100
    assert report["verdict"].startswith("The gain does not depend on the sharer")
    assert audit.result.exit_code == 3


def test_it_calls_a_harmful_adapter_harmful(audit):
    audit.adapter("c2c", change=amplify)
    assert "is harmful" in audit(audit.labelled_by("receiver_only"))["verdict"]


@pytest.mark.parametrize(
    ("method", "sharer", "settings"),
    [
        ("draft_kv", "qwen2", {"paced_layers": [1]}),
        ("draft_kv", "llama", {"wide": WIDE}),
        ("draft_kv", "llama", {"source": "prompt"}),
        ("c2c", "qwen2", {}),
        ("c2c", "llama", {"alignment": "longest"}),
    ],
)
def test_every_condition_answers_as_on_plain(audit, monkeypatch, method, sharer, settings):
    audit.adapter(method, sharer, **settings)
    rows = questions(4, (3, 5)) + [
        {"question": w, "answer": "sea", "context": "old"} for w in WORDS[:3]
    ]
    results, run = [], Conditions.run
    monkeypatch.setattr(Conditions, "run", lambda *a: results.append(run(*a)) or results[-1])
    data = str(write_rows(audit.folder / "rows.jsonl", rows))
    flags = {"adapter": str(audit.folder / "adapter"), "dtype": "float32", "engine": "embedded"}
    plain_audit.run_audits(flags | {"eager": True}, data, max_draft_tokens=5)
    for ours, plain in zip(*results, strict=True):
        assert ours["confidence"] == pytest.approx(plain["confidence"], abs=1e-4)
        for name in CONDITIONS:
            one, other = ours["conditions"][name], plain["conditions"][name]
            assert one["text"] == other["text"], name
            assert one.get("gold_loss") == pytest.approx(other.get("gold_loss"), abs=1e-4)
    assert any(
        r["conditions"]["matched"]["text"] != r["conditions"]["deranged"]["text"]
        for r in results[0]
    )


def test_adapter_only_with_one_donor_at_one_layer_is_deranged(audit):
    audit.adapter("draft_kv", layer_map={1: 1})
    audit([{"question": word, "answer": "sea"} for word in WORDS[:2]])
    for row in audit.rows():
        texts = {name: outcome["text"] for name, outcome in row["conditions"].items()}
        assert texts["adapter_only"] == texts["deranged"] != texts["receiver_only"]


def test_one_row_repeats_overlong_rows_and_markup(audit):
    audit.adapter("draft_kv")
    row = {"question": HTML, "choices": [HTML, "b", "c"], "answer": 0}
    report = audit(
        [row, row, row | {"answer": 1}, row | {"question": "x " * 99999}], out="<b>[red]"
    )
    (dataset,) = report["datasets"]
    assert dataset["rows"] == 1 and dataset["passed_over"] == {
        "repeated": 2,
        "too_long": 1,
        "trained_on": 0,
    }
    assert dataset["pairing_gain"] is dataset["scores"]["deranged"] is None
    assert report["verdict"].startswith("Too few rows")
    page = (audit.folder / "<b>[red]/report.html").read_text()
    assert "<script" not in page and "<b>" not in page and "&lt;script&gt;" in page
    assert "<b>[red]" in audit.result.stdout


def test_an_interrupted_audit_resumes_and_drafts_each_row_once(audit, monkeypatch):
    audit.adapter("draft_kv")
    monkeypatch.setattr(cases, "BLOCK_ROWS", 8)
    drafted, blocks, run = [], [], Conditions.run

    def counting(engine, sharer, asks, layers):
        drafted.extend(asks)
        return make_messages(engine, sharer, asks, layers)

    def failing(self, block):
        blocks.append(len(block))
        results = run(self, block)
        if len(blocks) == 2:
            raise MemoryError
        return results

    monkeypatch.setattr("kvmeld.audit.backend.make_messages", counting)
    monkeypatch.setattr(Conditions, "run", failing)
    with pytest.raises(MemoryError):
        audit(questions(26))
    with pytest.raises(InputError, match=r"other settings \(.*seed"):
        audit(questions(26), "--seed=1")
    resumed = audit(questions(26))["datasets"][0]
    assert blocks == [8, 8, 8, 10] and len(drafted) == 26
    straight = audit(questions(26), out="again")["datasets"][0]
    assert resumed["gold_loss"] == pytest.approx(straight["gold_loss"])


@pytest.mark.parametrize("name", sorted(path.stem for path in (RECIPES / "audits").iterdir()))
def test_each_bundled_audit_runs(audit, name):
    audit.adapter("c2c" if name.startswith("c2c") else "draft_kv")
    rows = [*questions(2), {"question": "1+1", "answer": "So\n#### 2"}]
    rows += [{"input": "Q", "context": "sea", "dataset": "qasper", "answers": ["sea"]}]
    (dataset,) = audit(rows, "--recipe", name, "--set=max_tokens=3")["datasets"]
    assert dataset["by_length"]["0-4k"]["rows"] == 4
    assert load_settings(AuditPlan, name, "audits", {"data": "x"}, ()).wording["choice"]


@pytest.mark.parametrize(
    ("row", "text", "score"),
    [
        (Row("evidence", "", ("the Red Sea", "x")), "Hmm.\nAnswer: red sea!\nMore.", 1),
        (Row("evidence", "", ("Red Sea",)), "It is the sea", 0.4),
        (Row("question", "", ("北京",)), "在北京。", 0.8),
        (Row("math", "", ("1200",)), "3 + 4 make $1,200.00.", 1),
        (Row("math", "", ("7",)), "The answer is 12, not 7", 0),
        (Row("question", "", ("a b c d",), task="gov_report"), "a x c d y z", 0.6),
        (
            Row("question", "", ("City",), task="trec", classes=("City", "Food")),
            "City or Food",
            0.5,
        ),
        (Row("question", "", ("Paragraph 12",), task="passage_retrieval_en_e"), "12 or 1", 0.5),
        (Row("question", "", ("x = 1",), task="lcc"), "```py\n# so\nx = 2\n```", 0.8),
    ],
)
def test_each_metric(row, text, score):
    assert grade(row, Answer(text), AuditPlan(data="x"))["score"] == pytest.approx(score)


def results(**scores):
    return [
        {"confidence": -index / 100}
        | {
            "conditions": {
                name: {
                    "score": s,
                    "correct": s == 1,
                    "metric": "accuracy",
                    "seconds": name == "matched",
                }
                for name, s in zip(scores, row, strict=True)
            }
        }
        for index, row in enumerate(zip(*scores.values(), strict=True))
    ]


def test_intervals_are_paired_and_tallies_count_both_ways():
    alone = [1] * 40 + [0] * 60
    matched, sharer = [1] * 50 + [0] * 50, [0] * 3 + [1] * 57 + [0] * 40
    summary = summarise(
        results(matched=matched, deranged=alone, receiver_only=alone, sharer_only=sharer), 0
    )
    assert summary["pairing_gain"] == pytest.approx({"value": 10, "low": 4.5, "high": 16}, abs=1)
    assert summary["performance_gap_recovered"]["value"] == pytest.approx(100 * 10 / 17)
    tallies = {"corrected": 3, "sharer_wrong": 43, "lost": 10, "sharer_right": 57}
    assert summary["against_sharer"]["matched"] == tallies
    assert summary["verdict"].endswith("whether the pair or the sharer alone is better.")


@pytest.mark.parametrize(
    ("matched", "deranged", "alone", "sharer", "words"),
    [
        (5, 2, 0, 5, "cannot tell whether the gain depends on the sharer"),
        (5, 5, 0, 5, "another row's message does as well"),
        (5, 3, 3, 5, "cannot tell whether the adapter or the message helps"),
        (5, 5, 5, 5, "no measurable gain"),
        (5, 0, 0, 5, "the sharer alone is as good, and cheaper"),
        (5, 0, 0, 10, "the sharer alone is better, and cheaper"),
    ],
)
def test_a_wide_interval_is_not_taken_for_no_effect(matched, deranged, alone, sharer, words):
    right = {"matched": matched, "deranged": deranged, "receiver_only": alone}
    scores = {k: [1] * n + [0] * (10 - n) for k, n in (right | {"sharer_only": sharer}).items()}
    assert words in summarise(results(**scores), 0)["verdict"]


def test_an_example_of_the_message_at_work_is_one_that_the_receiver_got_wrong():
    rows = results(matched=[1, 1], deranged=[0, 0], receiver_only=[1, 0], sharer_only=[1, 1])
    (example,) = _examples(rows)
    assert example == {"title": "Right only with its own message"} | rows[1]


def test_the_route_threshold_escalates_only_where_that_helps():
    route = calibrate(results(matched=[1] * 100, receiver_only=[1] * 61 + [0] * 39), 0)
    assert (route["threshold"], route["sharer_calls"], route["score"]) == (-0.6, 40, 100)
    assert (route["curve"][0]["score"], route["curve"][-1]["sharer_calls"]) == (60, 100)


def test_the_studies_agree_with_the_audit(audit):
    audit.adapter("c2c", change=amplify)
    data = write_rows(audit.folder / "rows.jsonl", audit.labelled_by("matched", 9))
    arguments = (
        "analyze",
        audit.folder / "adapter",
        "--data",
        data,
        "--out",
        audit.folder / "studies",
    )
    kvmeld(*arguments, "--shots=1", "--dtype=float32")
    found = json.loads((audit.folder / "studies/analysis.json").read_text())
    enrichment, replacement = found["enrichment"], found["replacement"]
    assert replacement["former"][-1] == replacement["latter"][-1] == 100
    assert replacement["former"][0] == enrichment["direct"] < 100
    assert enrichment["best_k"][-1] == enrichment["oracle"]
    assert (
        found["transformation"]["keys"]["error"]
        < found["transformation"]["keys"]["error_of_the_mean"]
    )
    assert (audit.folder / "studies/analysis.html").read_text().count("<img") == 4
    assert effective_rank(torch.diag(torch.tensor([4.0, 4, 4, 0]))) == pytest.approx(3)
    with pytest.raises(InputError, match="already exists"):
        kvmeld(*arguments)
