"""The parts from which the collaboration objective words its examples."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from kvmeld_adapters.chat import Messages, with_system
from kvmeld_adapters.config import Strict
from kvmeld_adapters.data.wording import Reply, template
from kvmeld_adapters.yaml_files import read_named_yaml

_Turn = Annotated[str, template("evidence", "question")]


class Frame(Strict):
    """Evidence beside a question."""

    system: _Turn | None = None
    turns: list[_Turn] = Field(min_length=1)  # in alternation, ending with the user's

    def fill(self, evidence: str, question: str) -> Messages:
        fields = {"evidence": evidence, "question": question}
        roles = [("assistant", "user")[left % 2] for left in range(len(self.turns), 0, -1)]
        turns = [
            {"role": role, "content": turn.format(**fields)}
            for role, turn in zip(roles, self.turns, strict=True)
        ]
        return with_system(turns, self.system and self.system.format(**fields))


class Format(Strict):
    instruction: str
    text: Annotated[str, template("answer")]


class Phrasings(Strict):
    evidence: list[Frame] = Field(min_length=1)
    brief: list[str] = Field(min_length=1)
    prefixes: list[Reply] = Field(min_length=1)
    openers: list[str] = Field(min_length=1)
    formats: list[Format] = Field(min_length=1)
    styles: list[str] = Field(min_length=1)
    json_requests: list[Annotated[str, template("key")]] = Field(min_length=1)
    json_keys: list[str] = Field(min_length=1)


def _by_name(value: Any) -> Any:
    return read_named_yaml(value, "phrasings") if isinstance(value, str) else value


NamedPhrasings = Annotated[Phrasings, BeforeValidator(_by_name)]
"""Given as a bundled name, a file, or in place."""
