"""How good one answer is, from 0 to 1, by the metric that its benchmark uses."""

import re
import string
from collections import Counter
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from rapidfuzz.distance import Indel

from kvmeld.audit.backend import Answer
from kvmeld.audit.plan import SPLIT_TEST, AuditPlan
from kvmeld_adapters.data.choices import find_choice
from kvmeld_adapters.data.holders import contains_answer
from kvmeld_adapters.data.row import LETTERS, Row

_NUMBER = re.compile(r"(?<![\d.])-?\d[\d,]*(?:\.\d+)?", re.ASCII)
_CUE = re.compile(r"answer(?: is\b:?|\**:)|####", re.IGNORECASE)
_WORD = re.compile(r"[\u3400-\u9fff]|[^\s\u3400-\u9fff]+")  # each Chinese character is a word
_PUNCTUATION = str.maketrans("", "", string.punctuation + "。，、！？：；“”‘’（）")


def grade(row: Row, answer: Answer, plan: AuditPlan) -> dict[str, Any]:
    """`score` is by `metric`. `correct` says whether it counts as right, for tallies."""
    text, extra = answer.text.rstrip("\ufffd").strip(), {}  # a character may be cut short
    if row.kind == "choice":
        named = find_choice(text, row.choices)
        chosen = named.choice if named else None
        if answer.scores:
            chosen = max(range(len(answer.scores)), key=answer.scores.__getitem__)
            text, extra = LETTERS[chosen], {"gold_loss": -answer.scores[row.correct]}
        metric, score = "accuracy", float(chosen == row.correct)
    elif row.kind == "math":
        metric, score = "accuracy", float(_same_number(text, row.answers[0]))
    elif row.task == SPLIT_TEST:
        metric, score = "answers found", float(contains_answer(text, row.answers))
        extra = {"f1": max(_f1(_conclusion(text), gold, row) for gold in row.answers)}
    elif task := _LONGBENCH.get(row.task.removesuffix("_e")):
        metric, score = "longbench", max(task(text, gold, row) for gold in row.answers)
    else:
        short = text if row.kind == "chat" else _conclusion(text)
        extra = {
            "f1": max(_f1(short, gold, row) for gold in row.answers),
            "exact_match": float(any(_words(short) == _words(gold) for gold in row.answers)),
        }
        metric, score = plan.metric, extra[plan.metric]
    return {"text": text, "metric": metric, "score": score, "correct": score >= 0.5} | extra


def _conclusion(text: str) -> str:
    """The line after the last "Answer:" or "the answer is", or else the first line."""
    return _first_line(_CUE.split(text)[-1])


def _first_line(text: str) -> str:
    return text.strip().partition("\n")[0]


def _words(text: str) -> list[str]:
    """SQuAD's normal form."""
    words = _WORD.findall(text.lower().translate(_PUNCTUATION))
    return [word for word in words if word not in ("a", "an", "the")] or words


def _same_number(text: str, gold: str) -> bool:
    """The first number after the last cue, or else the last number."""
    _, *cued = _CUE.split(text)
    numbers = (_NUMBER.findall(cued[-1])[:1] if cued else []) or _NUMBER.findall(text)[-1:]
    if not _NUMBER.fullmatch(gold):
        return _words(_conclusion(text)) == _words(gold)
    return any(Decimal(n.replace(",", "")) == Decimal(gold.replace(",", "")) for n in numbers)


def _f1(text: str, gold: str, row: Row) -> float:
    said, wanted = Counter(_words(text)), Counter(_words(gold))
    return 2 * (said & wanted).total() / max(said.total() + wanted.total(), 1)


def _rouge_l(text: str, gold: str, row: Row) -> float:
    """The F-measure of the longest common subsequence of words."""
    return Indel.normalized_similarity(text.split(), gold.split())


def _classification(text: str, gold: str, row: Row) -> float:
    named = [c for c in row.classes if c in _first_line(text) and (c == gold or c not in gold)]
    return 1 / len(named) if gold in named else 0.0


def _counting(text: str, gold: str, row: Row) -> float:
    """The share of its numbers that are the right one."""
    numbers, wanted = re.findall(r"\d+", text), re.findall(r"\d+", gold)[:1]
    return sum([number] == wanted for number in numbers) / max(len(numbers), 1)


def _code(text: str, gold: str, row: Row) -> float:
    lines = (line for line in text.split("\n") if not re.search("`|#|//", line))
    return Indel.normalized_similarity(next(lines, "").strip(), gold.strip())


_LONGBENCH: dict[str, Callable[[str, str, Row], float]] = {
    **dict.fromkeys(("narrativeqa", "qasper", "multifieldqa_en", "multifieldqa_zh"), _f1),
    **dict.fromkeys(("hotpotqa", "2wikimqa", "musique"), _f1),
    **dict.fromkeys(("gov_report", "qmsum", "multi_news"), _rouge_l),
    **dict.fromkeys(("passage_count", "passage_retrieval_en"), _counting),
    **dict.fromkeys(("lcc", "repobench-p"), _code),
    "trec": _classification,
    "triviaqa": lambda text, gold, row: _f1(_first_line(text), gold, row),
    "samsum": lambda text, gold, row: _rouge_l(_first_line(text), gold, row),
}
