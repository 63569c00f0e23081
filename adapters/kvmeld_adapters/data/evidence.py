"""A record's passage, or its list of paragraphs."""

from typing import Any

from pydantic import TypeAdapter, ValidationError

from kvmeld_adapters.data.record import Record, as_list, as_text, parse_cell
from kvmeld_adapters.data.row import Paragraph

_FIELDS = ("evidence", "context", "passage", "article")
_BOOLEAN = TypeAdapter(bool)


def read_evidence(record: Record) -> tuple[Paragraph, ...]:
    if not (name := record.find(*_FIELDS)):
        return ()
    given = parse_cell(record.take(name))
    if not isinstance(given, list | dict):  # SQuAD
        return (Paragraph(as_text(given, name), as_text(record.take("title"), "the title")),)
    facts = parse_cell(record.take("supporting_facts"))  # HotpotQA and 2Wiki
    try:
        gold = set(facts["title"] if isinstance(facts, dict) else (fact[0] for fact in facts))
        if isinstance(given, dict):
            columns = record.part(given, name)
            titles, texts = columns.take("title"), columns.take("sentences", "content")
            if not (isinstance(titles, list) and isinstance(texts, list)):
                raise TypeError
            given = zip(titles, texts, strict=True)
        paragraphs = [_paragraph(record.part(_fields(item, gold), name)) for item in given]
    except (KeyError, IndexError, TypeError) as error:
        raise ValueError(f"{name} must be text, or paragraphs that each have a text") from error
    return tuple(paragraph for paragraph in paragraphs if paragraph)


def _fields(item: Any, gold: set[str]) -> dict[str, Any]:
    """A paragraph may be an object, a text, or a pair of a title and its sentences."""
    if isinstance(item, dict):
        return item
    if isinstance(item, str):
        return {"text": item}
    title, sentences = item
    text = " ".join(as_text(each, "a sentence") for each in as_list(sentences, "sentences"))
    return {"title": title, "text": text, "gold": title in gold if gold else None}


def _paragraph(fields: Record) -> Paragraph | None:
    if not fields.has("text"):
        raise KeyError("text")
    if not (text := as_text(fields.take("text"), "evidence")):
        return None
    try:
        gold = _BOOLEAN.validate_python(fields.take("gold")) if fields.find("gold") else None
    except ValidationError as error:
        raise ValueError("a paragraph's gold must be true or false") from error
    return Paragraph(text, as_text(fields.take("title"), "a title"), gold)
