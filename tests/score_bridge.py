"""Score a served bridge beside each model alone, by the text that it generates over HTTP.

    kvmeld serve &
    python tests/score_bridge.py --squad FILE --hotpot FILE --choice FILE ... --out answers.json

The prompts are the audit's, which no bundled recipe trains on. A draft is greedy, so it is what
`sharer_only` would answer, and is scored as that. The figures are printed, and not asserted.
"""

import argparse
import json
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
from scipy.stats import bootstrap

from kvmeld.audit.backend import Answer
from kvmeld.audit.cases import split_test_rows
from kvmeld.audit.metrics import grade
from kvmeld.audit.plan import AuditPlan
from kvmeld_adapters.data.holders import contains_answer
from kvmeld_adapters.data.load import load_rows
from kvmeld_adapters.data.wording import pose

PLAN = AuditPlan(data=["unused"])
MAX_TOKENS = 32  # of every draft and answer
SCHEMA = {
    "type": "object",
    "properties": {"reply": {"type": "string", "maxLength": 80}},
    "required": ["reply"],
    "additionalProperties": False,
}


def posed(row, evidence):
    asked = pose(row, PLAN.wording[row.kind][0], evidence, seed=0)
    return {"messages": asked.messages, "sharer_messages": asked.sharer_messages}


def found(row, text):
    return contains_answer(text, row.answers)


def f1(row, text):
    return grade(row, Answer(text), PLAN)["f1"]


def accuracy(row, text):
    return grade(row, Answer(text), PLAN)["score"]


class Scorer:
    def __init__(self, url, limit):
        self.client = httpx.Client(base_url=url, timeout=3600, trust_env=False)
        self.limit, self.answers = limit, {}

    def draw(self, rows, count):
        return random.Random(0).sample(rows, len(rows))[: min(count, self.limit or count)]

    def ask(self, title, bodies, *others):
        """The texts by condition: the pair's, the sharer's, and those of the other methods."""

        def send(body):
            limits = {"max_tokens": MAX_TOKENS, "max_draft_tokens": MAX_TOKENS}
            response = self.client.post("/v1/collaborate", json=limits | body)
            return response.raise_for_status().json()

        texts = {}
        with ThreadPoolExecutor(60) as pool:
            for method in ("draft_kv", *others):
                options = {"method": method, "return_draft": True, "temperature": 0}
                replies = list(pool.map(send, [body | options for body in bodies]))
                texts[method] = [reply["choices"][0]["message"]["content"] for reply in replies]
                if method == "draft_kv":
                    texts["sharer_only"] = [reply["collaboration"]["draft"] for reply in replies]
        self.answers[title] = {"requests": bodies} | texts
        return texts

    def split_test(self, squad):
        rows = self.draw(split_test_rows(squad, seed=0), 400)
        bodies = [posed(row, "split") for row in rows]
        texts = self.ask("split", bodies, "receiver_only", "t2t")
        theirs = [
            found(r, b["sharer_messages"][-1]["content"]) for r, b in zip(rows, bodies, strict=True)
        ]
        report("The split test", rows, texts, found)
        report("  by F1", rows, texts, f1)
        report("  the sharer holds the answer", rows, texts, found, np.array(theirs))
        report("  the receiver holds it", rows, texts, found, ~np.array(theirs))

    def unrelated(self, squad):
        rows = self.draw(split_test_rows(squad, seed=0), 200)
        own = [posed(row._replace(evidence=row.evidence[:1]), "both") for row in rows]
        pairs = zip(own, [*own[1:], own[0]], strict=True)
        bodies = [body | {"sharer_messages": other["messages"]} for body, other in pairs]
        report("An unrelated draft", rows, self.ask("unrelated", bodies, "receiver_only"), found)

    def whole_passage(self, squad):
        rows = self.draw(squad, 150)
        bodies = [posed(row, "sharer") for row in rows]
        texts = self.ask("passage", bodies)
        report("The whole passage with the sharer", rows, texts, found)

        known = [i for i, row in enumerate(rows) if found(row, texts["sharer_only"][i])][:50]
        form = {"type": "json_schema", "json_schema": {"name": "reply", "schema": SCHEMA}}
        asking = [bodies[i] | {"response_format": form, "max_tokens": 128} for i in known]
        values = [json_reply(text) for text in self.ask("json", asking)["draft_kv"]]
        right = sum(found(rows[i], value or "") for i, value in zip(known, values, strict=True))
        valid = sum(value is not None for value in values)
        print(f"A JSON schema: {valid} of {len(known)} are valid, and {right} right", flush=True)

    def two_hops(self, hotpot):
        rows = self.draw(hotpot, 200)
        texts = self.ask("hotpot", [posed(row, "split") for row in rows], "receiver_only")
        report("HotpotQA with split evidence, F1", rows, texts, f1)

    def choices(self, path):
        rows = self.draw(load_rows(path), 500)
        texts = self.ask(Path(path).name, [posed(row, "both") for row in rows])
        report(Path(path).name, rows, texts, accuracy)


def json_reply(text):
    try:
        return json.loads(text)["reply"]
    except ValueError:
        return None


def report(title, rows, texts, metric, chosen=slice(None)):
    """Each condition's score, and the pair's lead on it with a 95% paired bootstrap interval."""
    scores = {
        name: 100 * np.array([metric(*each) for each in zip(rows, own, strict=True)], float)[chosen]
        for name, own in texts.items()
    }
    pair = scores.pop("draft_kv")
    line = f"{title}, {len(pair)} rows: draft_kv {pair.mean():.1f}"
    for name, own in scores.items():
        low, high = bootstrap([pair - own], np.mean, method="percentile", rng=0).confidence_interval
        line += f"; {name} {own.mean():.1f}, {(pair - own).mean():+.1f} [{low:.1f}, {high:.1f}]"
    print(line, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--squad", help="SQuAD's validation rows")
    parser.add_argument("--only-split", action="store_true", help="skip SQuAD's other tests")
    parser.add_argument("--hotpot", help="HotpotQA's validation rows")
    parser.add_argument("--choice", action="append", default=[], help="multiple-choice rows")
    parser.add_argument("--limit", type=int, help="fewer rows for each test")
    parser.add_argument("--out", type=Path, required=True, help="a file for every answer")
    options = parser.parse_args()
    scorer = Scorer(options.url, options.limit)
    try:
        if options.squad:
            scorer.split_test(squad := load_rows(options.squad))
        if options.squad and not options.only_split:
            scorer.unrelated(squad)
            scorer.whole_passage(squad)
        if options.hotpot:
            scorer.two_hops(load_rows(options.hotpot))
        for path in options.choice:
            scorer.choices(path)
    finally:
        options.out.write_text(json.dumps(scorer.answers, indent=1), encoding="utf-8")


if __name__ == "__main__":
    main()
