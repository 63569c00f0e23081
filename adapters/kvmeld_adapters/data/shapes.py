"""From a record in any of the common shapes to a `Row`. A malformed one raises `ValueError`."""

import re
from collections.abc import Iterator
from typing import Any

from kvmeld_adapters.data.evidence import read_evidence
from kvmeld_adapters.data.multiple_choice import correct_index, read_options
from kvmeld_adapters.data.record import (
    Record,
    UnusableError,
    as_list,
    as_text,
    join_texts,
    parse_cell,
)
from kvmeld_adapters.data.row import Kind, Row

CONVERSATION = ("messages", "conversations", "conversation")
QUESTION = ("question", "question_stem", "instruction", "prompt", "query", "input")
_COMPLETION = ("output", "response", "completion")
_ANSWER = ("answers", "answer", "answerkey", *_COMPLETION)
_ROLES = {"system": "system", "developer": "system", "user": "user", "human": "user"}
_ROLES |= {"assistant": "assistant", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
_TOOL_ROLES = ("tool", "function", "function_call", "function_response", "observation")
_TASKS = {  # LongBench's own files leave the instruction out
    **dict.fromkeys(("gov_report", "multi_news", "samsum"), "Summarise the text above."),
    **dict.fromkeys(("lcc", "repobench-p"), "Write the next line of the code above."),
    "passage_count": "How many different paragraphs are there above? Give only the number.",
    "passage_retrieval_en": "Which paragraph does that abstract describe? Give only its number.",
}
_NUMBER = re.compile(r"-?\$?(?:(?:[1-9]\d{0,2}(?:,\d{3})+|\d+)(?:[./]\d+)?|\.\d+)%?")
_CALCULATION = re.compile(r"<<[-+*/().,\d ]+=[-+.,/e\d ]+>>")  # GSM8K's, such as <<48/2=24>>


def unpack(record: Record) -> Iterator[Record]:
    """The record itself, those in its list `data`, or a SQuAD article's questions."""
    key = next((key for key in ("data", "paragraphs", "qas") if record.is_list(key)), "")
    if not key or record.has(*QUESTION, *CONVERSATION):
        yield record
        return
    for fields in record.take(key):
        yield from unpack(record.part(fields, inherit=("title", "context")))


def to_row(record: Record) -> Row:
    system = as_text(record.take("system", "system_prompt"), "system", keep_indent=True)
    if name := record.find(*CONVERSATION):
        row = _conversation(record, name)
    elif record.has(*QUESTION):
        row = _question_and_answer(record)
    else:
        raise ValueError(
            "a row needs messages, conversations, or a question and its answer, "
            f"but has only: {', '.join(record.names[:12]) or 'empty fields'}"
        )
    if not row.question:
        raise UnusableError("no question")
    if not any(row.answers):
        raise UnusableError("no answer")
    if system and (turn := {"role": "system", "content": system}) not in row.history:
        return row._replace(history=(turn, *row.history))
    return row


def _conversation(record: Record, name: str) -> Row:
    turns = [_turn(record, name, turn) for turn in as_list(record.take(name), "the conversation")]
    messages = [turn for turn in turns if turn["content"] or turn["role"] != "system"]
    while messages and messages[-1]["role"] != "assistant":
        record.changes.add("the turns after the last answer dropped")
        messages.pop()
    if len(messages) < 2 or messages[-2]["role"] != "user":
        raise UnusableError("no answer")
    *history, question, answer = messages
    return Row("chat", question["content"], (answer["content"],), tuple(history))


def _turn(record: Record, name: str, fields: Any) -> dict[str, str]:
    if not isinstance(fields, dict):
        raise ValueError("each turn must be an object with a role and content")
    turn = record.part(fields, name)
    role, content = str(turn.take("role", "from")).strip().lower(), turn.take("content", "value")
    if role in _TOOL_ROLES or turn.find("tool_calls", "function_call"):
        raise UnusableError("tool calls")
    if role not in _ROLES:
        raise ValueError(f"a turn's role must be system, user or assistant, not {role!r:.40}")
    if isinstance(content, list):
        parts = [turn.part(part, "content") for part in content if isinstance(part, dict)]
        if len(parts) < len(content) or any(part.take("type") != "text" for part in parts):
            raise UnusableError("content that is not text")
        content = "\n".join(as_text(p.take("text"), "a part", keep_indent=True) for p in parts)
    return {"role": _ROLES[role], "content": as_text(content, "a turn's content", keep_indent=True)}


def _question_and_answer(record: Record) -> Row:
    if not (field := record.find(*_ANSWER)):
        raise UnusableError("no answer")
    answer, asked = record.take(field), record.take("question", "question_stem", "query")
    nested = record.part(asked, "question") if isinstance(asked, dict) else None  # as in ARC
    question = _question(record, nested.take("stem") if nested else asked)
    if options := read_options(nested if nested and nested.has("choices") else record, answer):
        correct = correct_index(record, options, answer, is_label=field == "answerkey")
        # The passage joins the question, so that no wording of a choice can leave it out.
        passage = [join_texts([p.title, p.text], "\n") for p in read_evidence(record)]
        question, choices = question and join_texts([*passage, question]), options.texts
        return Row("choice", question, (choices[correct],), choices=choices, correct=correct)
    if record.has("instruction") and asked == "":  # Alpaca and Dolly
        context = as_text(record.take("context", "passage"), "the context", keep_indent=True)
        return Row("chat", join_texts([question, context]), _answers(record, field, answer))
    if field == "answers" and record.find("task", "dataset") and asked == "":
        return _longbench(record, question, _answers(record, field, answer, keep_indent=True))
    answers = _answers(record, field, answer)
    if evidence := read_evidence(record):
        if any(p.gold for p in evidence) and not all(p.gold for p in evidence):
            record.changes.add("paragraphs that are not gold, and so are left out of prompts")
        return Row("evidence", question, answers, evidence=evidence)
    kind: Kind = "chat" if record.has("response", "completion") else "question"
    return _math(record, question, answers) or Row(kind, question, answers)


def _question(record: Record, asked: Any) -> str:
    """All that the row asks: its instruction, prompt, question and input, in that order."""
    question = as_text(asked, "the question")
    instruction = as_text(record.take("instruction"), "the instruction", keep_indent=True)
    # Beside those, a prompt is often the same text again, in some model's template or as messages.
    other = record.peek("prompt")
    is_copy = any(
        t and (isinstance(other, list) or t in str(other)) for t in (question, instruction)
    )
    prompt = "" if is_copy else as_text(record.take("prompt"), "the prompt", keep_indent=True)
    given = as_text(record.take("input"), "the input", keep_indent=True)
    return join_texts([instruction, prompt, question, given])


def _answers(record: Record, field: str, value: Any, keep_indent: bool = False) -> tuple[str, ...]:
    def unwrap(item: Any) -> Any:  # SQuAD keeps an answer's text beside its position
        has_text = isinstance(item, dict) and "text" in item
        return record.part(item, field).take("text") if has_text else item

    value = unwrap(parse_cell(value) if field == "answers" else value)
    listed = value if isinstance(value, list) else [value]
    texts = (as_text(unwrap(a), "an answer", keep_indent or field in _COMPLETION) for a in listed)
    return tuple(dict.fromkeys(filter(None, texts)))


def _longbench(record: Record, question: str, answers: tuple[str, ...]) -> Row:
    task = as_text(record.take("task", "dataset"), "the task")
    if context := as_text(record.take("context"), "the context"):
        instruction = _TASKS.get(task.removesuffix("_e"), "Give only the answer.")
        question = join_texts([context, question, instruction])
    listed = parse_cell(record.take("all_classes")) or []
    classes = _answers(record, "all_classes", listed)
    return Row("question", question, answers, task=task, classes=classes)


def _math(record: Record, question: str, answers: tuple[str, ...]) -> Row | None:
    """A row with a `solution`, or whose answer ends in `#### N` as GSM8K's do."""
    if len(answers) != 1:
        return None
    working, mark, result = answers[0].rpartition("\n####")
    if not (mark and _NUMBER.fullmatch(result := result.strip())):
        if not record.has("solution"):
            return None
        working, result = "", answers[0]
    texts = (as_text(text, "the solution") for text in (record.take("solution"), working))
    solution, annotations = _CALCULATION.subn("", join_texts(texts, "\n"))
    if annotations:
        record.changes.add("calculator annotations removed")
    if "," in result and _NUMBER.fullmatch(result):
        record.changes.add("thousands separators removed from the answer")
        result = result.replace(",", "")
    return Row("math", question, (result,), solution=solution)
