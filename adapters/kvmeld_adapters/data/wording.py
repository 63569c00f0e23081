"""How a row is put to the two models. Templates are filled once, so a row's text stays text."""

import random
from string import Formatter
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AfterValidator, BeforeValidator, Field

from kvmeld_adapters.chat import Messages
from kvmeld_adapters.config import Strict
from kvmeld_adapters.data.holders import needed_evidence
from kvmeld_adapters.data.row import LETTERS, Kind, Paragraph, Row
from kvmeld_adapters.yaml_files import read_named_yaml

Evidence = Literal["split", "sharer", "both"]


def template(*names: str) -> AfterValidator:
    def check(text: str) -> str:
        for _, name, spec, conversion in Formatter().parse(text):
            if name not in (None, *names) or spec or conversion:
                raise ValueError(f"{{{name}}} is not one of {', '.join(names)}")
        return text

    return AfterValidator(check)


_Prompt = Annotated[str, template("question", "options", "letters", "context")]


class Reply(Strict):
    """A form of the reference answer."""

    prefix: str = ""  # forced, and not scored
    text: Annotated[str, template("answer", "letter", "solution")] = "{answer}"
    ends: bool = True
    after_lead: bool = False  # the prefix is what the draft says before it names a choice


class Wording(Strict):
    prompt: _Prompt = "{context}{question}"
    sharer: _Prompt | None = None  # instead of `prompt`
    system: str | None = None
    option: Annotated[str, template("letter", "text")] = "{letter}. {text}"
    context: Annotated[str, template("paragraphs")] = "{paragraphs}\n\n"  # dropped with none
    paragraph: Annotated[str, template("title", "text")] = "{text}"
    replies: list[Reply] = [Reply()]


def _by_name(value: Any) -> Any:
    return read_named_yaml(value, "wordings") if isinstance(value, str) else value


def _complete(wordings: dict[Kind, list[Wording]]) -> dict[Kind, list[Wording]]:
    return {
        "chat": [Wording()],
        "question": [Wording()],
        "evidence": [Wording()],
        "choice": [
            Wording(prompt="{question}\n{options}", replies=[Reply(text="{letter}. {answer}")])
        ],
        "math": [Wording(replies=[Reply(text="{solution}\nThe answer is {answer}.")])],
        **wordings,
    }


Wordings = Annotated[
    dict[Kind, Annotated[list[Wording], Field(min_length=1)]],
    BeforeValidator(_by_name),
    AfterValidator(_complete),
]
"""Given as a bundled name, a file, or in place."""


class Posed(NamedTuple):
    row: Row
    messages: Messages
    sharer_messages: Messages | None  # None: the same
    replies: list[Reply]  # with their text filled in


def pose(row: Row, wording: Wording, evidence: Evidence, seed: int) -> Posed:
    letters = LETTERS[: len(row.choices)]
    options = zip(letters, row.choices, strict=True)
    fields = {
        "question": row.question,
        "options": "\n".join(wording.option.format(letter=a, text=b) for a, b in options),
        "letters": "/".join(letters),
    }
    system = wording.system if not row.history else None
    history = [{"role": "system", "content": system}] if system else row.history

    def ask(template: str, paragraphs: list[Paragraph]) -> Messages:
        joined = "\n\n".join(wording.paragraph.format(**p._asdict()) for p in paragraphs)
        context = wording.context.format(paragraphs=joined) if paragraphs else ""
        return [*history, {"role": "user", "content": template.format(context=context, **fields)}]

    theirs, ours = _deal(row, evidence, seed)
    messages, told = ask(wording.prompt, ours), ask(wording.sharer or wording.prompt, theirs)
    answer = {"answer": row.answers[0], "letter": LETTERS[row.correct], "solution": row.solution}
    replies = [r.model_copy(update={"text": r.text.format(**answer)}) for r in wording.replies]
    return Posed(row, messages, None if told == messages else told, replies)


def _deal(row: Row, evidence: Evidence, seed: int) -> tuple[list[Paragraph], list[Paragraph]]:
    """The sharer's paragraphs and the receiver's. Known distractors go to neither."""
    paragraphs = needed_evidence(row)
    if evidence == "split" and any(paragraph.gold for paragraph in paragraphs):
        random.Random(f"{seed} {row.question}").shuffle(paragraphs)
        return paragraphs[::2], paragraphs[1::2]
    return paragraphs, paragraphs if evidence == "both" else []
