"""Reading training rows from JSON Lines, gzipped or not."""

import gzip
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import BaseModel, Field, ValidationError, model_validator

from kvmeld_adapters.chat import Messages
from kvmeld_adapters.errors import InputError, explain


class Row(NamedTuple):
    messages: Messages  # what the receiver sees
    sharer_messages: Messages
    answer: str


class _Message(BaseModel):
    role: Literal["system", "user", "assistant"]
    content: str


class _Paragraph(BaseModel):
    text: str


class _Record(BaseModel):
    """A conversation that ends with its answer, or a question with the sharer's evidence."""

    messages: list[_Message] | None = Field(None, min_length=2)
    question: str | None = None
    answers: list[str] = []
    evidence: list[_Paragraph] = []

    @model_validator(mode="after")
    def _has_an_answer(self) -> "_Record":
        if self.messages and self.messages[-1].role != "assistant":
            raise ValueError("messages must end with the assistant's answer")
        if not self.messages and not (self.question and self.answers):
            raise ValueError("a row needs messages, or question and answers")
        return self

    def row(self) -> Row:
        if self.messages:
            messages = [message.model_dump() for message in self.messages[:-1]]
            return Row(messages, messages, self.messages[-1].content)
        assert self.question
        informed = "\n\n".join([*(paragraph.text for paragraph in self.evidence), self.question])
        asked, told = ([{"role": "user", "content": text}] for text in (self.question, informed))
        return Row(asked, told, self.answers[0])


def read_rows(path: Path) -> Iterator[Row]:
    opener = gzip.open if path.suffix == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as lines:
            for number, line in enumerate(lines, 1):
                try:
                    if line.strip():
                        yield _Record.model_validate_json(line).row()
                except ValidationError as error:
                    raise InputError(f"{path}, line {number}: {explain(error)}") from error
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise InputError(f"cannot read {path} as UTF-8 JSON Lines: {error}") from error
