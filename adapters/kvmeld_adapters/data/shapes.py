"""From a record in any of the common shapes to a `Row`. A malformed one raises `ValueError`."""

import ast
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import takewhile
from typing import Any

from kvmeld_adapters.data.row import LETTERS, Paragraph, Row

Record = Mapping[str, Any]

CONVERSATION = ("messages", "conversations", "conversation")
QUESTION = ("question", "question_stem", "instruction", "prompt", "query", "input")
_ANSWER = ("answers", "answer", "answerkey", "output", "response", "completion")
_ROLES = {"system": "system", "developer": "system", "user": "user", "human": "user"}
_ROLES |= {"assistant": "assistant", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
_TOOL_ROLES = ("tool", "function", "function_call", "function_response", "observation")
_TASKS = {  # LongBench's own files leave the instruction out
    **dict.fromkeys(("gov_report", "multi_news", "samsum"), "Summarise the text above."),
    **dict.fromkeys(("lcc", "repobench-p"), "Write the next line of the code above."),
    "passage_count": "How many different paragraphs are there above? Give only the number.",
    "passage_retrieval_en": "Which paragraph does that abstract describe? Give only its number.",
}


class UnusableError(Exception):
    """A well-formed record that teaches nothing. The message completes "rows with ..."."""


def unpack(value: Any) -> Iterator[Record]:
    """The records in a JSON value: itself, a list under `data`, or a SQuAD article's questions."""
    if not isinstance(value, dict):
        raise ValueError(f"a row must be an object, not {type(value).__name__}")
    record = {str(name).strip().lower(): item for name, item in value.items() if item is not None}
    for key in ("data", "paragraphs", "qas"):
        if isinstance(record.get(key), list) and not record.keys() & set(QUESTION):
            shared = {name: record[name] for name in ("title", "context") if name in record}
            for inner in record[key]:
                yield from (shared | dict(each) for each in unpack(inner))
            return
    yield record


def to_row(record: Record) -> Row:
    if turns := _first(record, *CONVERSATION):
        row = _conversation(_list(turns, "the conversation"), record.get("system"))
    elif not record.keys() & set(QUESTION):
        raise ValueError(
            "a row needs messages, conversations, or a question and its answer, "
            f"but has only: {', '.join(list(record)[:12]) or 'empty fields'}"
        )
    else:
        row = _question(record)
    if not row.question:
        raise UnusableError("no question")
    if not any(row.answers):
        raise UnusableError("no answer")
    return row


def _first(record: Record, *names: str) -> Any:
    return next((record[name] for name in names if record.get(name, "") not in ("", [])), "")


def _text(value: Any, what: str) -> str:
    if value is None or value != value:  # NaN is pandas' empty cell
        return ""
    if isinstance(value, dict | list | bytes):
        raise ValueError(f"{what} must be text, not {type(value).__name__}")
    text = str(value).replace("\r\n", "\n").strip()
    text.encode()  # refuses lone surrogates
    return text


def _nested(value: Any) -> Any:
    """What a sheet's cell holds, if it spells a list or an object in JSON or in Python."""
    if isinstance(value, str) and re.match(r"\s*(\[\s*[\[{\"'\]\d-]|\{\s*[\"'])", value):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
        if re.search(r"\barray\(|'\s+'|'\s+\"|\"\s+'", value):
            raise ValueError(f"{value:.40} is a printed NumPy array: save the list as JSON")
        with suppress(ValueError, SyntaxError, RecursionError):
            return ast.literal_eval(value.strip())
    return value


def _list(value: Any, what: str) -> list[Any]:
    if not isinstance(value := _nested(value), list):
        raise ValueError(f"{what} must be a list")
    return value


def _conversation(turns: list[Any], system: Any) -> Row:
    messages = [{"role": "system", "content": _text(system, "system")}]
    for turn in turns:
        if not isinstance(turn, dict):
            raise ValueError("each turn must be an object with a role and content")
        role = str(_first(turn, "role", "from")).strip().lower()
        content = turn.get("content", turn.get("value"))
        if role in _TOOL_ROLES or turn.get("tool_calls"):
            raise UnusableError("tool calls")
        if role not in _ROLES:
            raise ValueError(f"a turn's role must be system, user or assistant, not {role!r:.40}")
        if isinstance(content, list):
            if not all(isinstance(part, dict) and part.get("type") == "text" for part in content):
                raise UnusableError("content that is not text")
            content = "\n".join(_text(part.get("text"), "a part") for part in content)
        messages.append({"role": _ROLES[role], "content": _text(content, "a turn's content")})
    messages = [m for m in messages if m["content"] or m["role"] != "system"]
    while messages and messages[-1]["role"] != "assistant":
        messages.pop()
    if len(messages) < 2 or messages[-2]["role"] != "user":
        raise UnusableError("no answer")
    *history, question, answer = messages
    return Row("chat", question["content"], (answer["content"],), tuple(history))


def _question(record: Record) -> Row:
    asked = _first(record, *QUESTION)
    if isinstance(asked, dict):  # ARC's and OpenBookQA's own files
        record, asked = {**record, "choices": asked.get("choices")}, asked.get("stem")
    question, answer = _text(asked, "the question"), _first(record, *_ANSWER)
    if not record.keys() & set(_ANSWER):
        raise UnusableError("no answer")
    if _first(record, "choices", "options") or record.keys() >= {"a", "b"}:
        return _choice(record, question, answer)
    answers = _answers(answer, several="answers" in record)
    if "instruction" in record and "question" not in record:  # Alpaca and Dolly
        extra = _text(_first(record, "input", "context"), "the input")
        system = _text(record.get("system"), "system")
        history = ({"role": "system", "content": system},) if system else ()
        return Row("chat", f"{question}\n\n{extra}".strip(), answers, history)
    if "answers" in record and (task := _first(record, "task", "dataset")):  # LongBench
        if context := _text(record.get("context"), "the context"):
            asked = _TASKS.get(str(task).removesuffix("_e"), "Give only the answer.")
            question = "\n\n".join(filter(None, [context, question, asked]))
        listed = _nested(record.get("all_classes"))
        classes = _answers(listed, several=True) if isinstance(listed, list) else ()
        return Row("question", question, answers, task=_text(task, "the task"), classes=classes)
    if evidence := _evidence(record):
        return Row("evidence", question, answers, evidence=evidence)
    working, mark, result = "".join(answers[:1]).rpartition("\n####")
    if mark or "solution" in record:  # GSM8K
        solution = re.sub(r"<<[^<>]*>>", "", _text(record.get("solution", working), "the solution"))
        return Row("math", question, (result.replace(",", "").strip(),), solution=solution)
    return Row(
        "chat" if record.keys() & {"response", "completion"} else "question", question, answers
    )


def _answers(value: Any, several: bool) -> tuple[str, ...]:
    value = _nested(value) if several else value
    value = value.get("text", value) if isinstance(value, dict) else value
    listed = value if isinstance(value, list) else [value]
    texts = (_text(a.get("text", a) if isinstance(a, dict) else a, "an answer") for a in listed)
    return tuple(dict.fromkeys(filter(None, texts)))


def _choice(record: Record, question: str, answer: Any) -> Row:
    given, labels = _nested(_first(record, "choices", "options")), []
    if not given:  # a column for each letter, as in C-Eval
        given = {c: record[c.lower()] for c in takewhile(lambda c: c.lower() in record, LETTERS)}
    if isinstance(given, dict):
        by_column = "text" in given
        labels = _list(given.get("label", []), "the labels") if by_column else list(given)
        given = given["text"] if by_column else list(given.values())
    options = _list(given, "the choices")
    if all(isinstance(option, dict) for option in options):
        labels, options = ([option.get(key) for option in options] for key in ("label", "text"))
    choices = [_text(option, "a choice") for option in options]
    while choices and not choices[-1]:
        choices.pop()
    if not 2 <= len(choices) <= len(LETTERS):
        raise ValueError(f"a question needs 2 to {len(LETTERS)} choices, not {len(choices)}")
    if record.get("error_type") in ("no_correct_answer", "expert"):  # MMLU-Redux
        raise UnusableError("no agreed answer")
    correct = _index(answer, choices, [str(label).upper() for label in labels])
    fix = _text(record.get("correct_answer"), "correct_answer")
    if fix and record.get("error_type") == "wrong_groundtruth":
        try:
            correct = _index(int(fix) if fix.isdecimal() else fix, choices, [])
        except ValueError:
            raise UnusableError("no agreed answer") from None
    return Row("choice", question, (choices[correct],), choices=tuple(choices), correct=correct)


def _index(answer: Any, choices: list[str], labels: list[str]) -> int:
    """A label, a letter, the choice's text, or, among unlabelled choices, an index from 0."""
    if not (text := _text(answer, "the answer")):
        raise UnusableError("no answer")
    label, names = text.strip("().").upper(), (labels or list(LETTERS))[: len(choices)]
    if label in names:
        return names.index(label)
    by_text = [i for i, choice in enumerate(choices) if choice.casefold() == text.casefold()][:1]
    by_index = [i for i in range(len(choices)) if not labels and text in (str(i), f"{i}.0")]
    readings = {*by_index, *(by_text if isinstance(answer, str) or labels else ())}
    if len(readings) > 1:
        raise ValueError(f"the answer {text} is both an index and another choice: give its letter")
    if not readings:
        known = f"{', '.join(names)}{'' if labels else ', an index from 0'} or a choice's text"
        raise ValueError(f"the answer {text!r:.40} must be {known}")
    return readings.pop()


def _evidence(record: Record) -> tuple[Paragraph, ...]:
    given = _nested(_first(record, "evidence", "context", "passage"))
    if not isinstance(given, list | dict):  # SQuAD
        given = [{"text": given, "title": record.get("title")}]
    facts = _nested(record.get("supporting_facts", []))  # HotpotQA and 2Wiki
    try:
        gold = set(facts["title"] if isinstance(facts, dict) else (fact[0] for fact in facts))
        if isinstance(given, dict):
            given = zip(given["title"], _first(given, "sentences", "content"), strict=True)
        paragraphs = [_paragraph(item, gold) for item in given]
    except (KeyError, IndexError, TypeError) as error:
        raise ValueError("evidence must be text, or paragraphs that each have a text") from error
    return tuple(paragraph for paragraph in paragraphs if paragraph.text)


def _paragraph(item: Any, gold: set[str]) -> Paragraph:
    if isinstance(item, str):
        item = {"text": item}
    elif not isinstance(item, dict):
        title, sentences = item
        text = " ".join(_text(sentence, "a sentence") for sentence in _list(sentences, "sentences"))
        item = {"title": title, "text": text, "gold": title in gold if gold else None}
    needed = None if item.get("gold") is None else bool(item["gold"])
    return Paragraph(_text(item["text"], "evidence"), _text(item.get("title"), "a title"), needed)
