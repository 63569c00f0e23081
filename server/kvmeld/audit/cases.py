"""A dataset's rows as requests, in blocks that exchange their messages."""

import logging
import random
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from kvmeld.audit.plan import SPLIT_TEST, AuditPlan
from kvmeld.methods.pair import Pair
from kvmeld.methods.t2t import with_draft
from kvmeld.request import ChatRequest
from kvmeld_adapters.chat import ChatTokenizer
from kvmeld_adapters.checkpoints.trained_rows import fingerprint, read_trained_rows
from kvmeld_adapters.data.holders import contains_answer, needed_evidence, split_sentences
from kvmeld_adapters.data.row import LETTERS, Row
from kvmeld_adapters.data.wording import pose
from kvmeld_adapters.errors import InputError
from kvmeld_adapters.models import LanguageModel

log = logging.getLogger(__name__)

BLOCK_ROWS = 64
_LEAST_BLOCK_ROWS = 6  # so that each row has five donors


Context = Callable[[LanguageModel], int]


class Case(NamedTuple):
    row: Row
    request: ChatRequest  # its `sharer_messages`, if any, are for the draft
    by_logits: bool


class Dataset(NamedTuple):
    name: str
    blocks: list[list[Case]]
    repeated: int  # rows passed over, for each reason
    too_long: int
    trained_on: int = 0


def dataset_names(references: list[str]) -> list[str]:
    """Files lose their folders, unless two would then have one name."""
    short = [Path(r).name if Path(r).expanduser().exists() else r for r in references]
    return [f"{s} ({n})" if short.count(s) > 1 else s for n, s in enumerate(short, 1)]


def make_datasets(
    name: str, rows: list[Row], plan: AuditPlan, pair: Pair, context: Context
) -> list[Dataset]:
    """The rows that the adapter was not trained on, and then their split test, if there is one."""
    trained = set[str]().union(*map(read_trained_rows, pair.folders))
    fresh = [row for row in rows if not (trained and fingerprint(row) in trained)]
    if not fresh:
        raise InputError(f"the adapter was trained on every row of {name}: audit it on others")
    if trained_on := len(rows) - len(fresh):
        log.info("%s: skipped %d rows that the adapter was trained on", name, trained_on)
    datasets = [make_dataset(name, fresh, plan, pair, context)._replace(trained_on=trained_on)]
    if plan.split_test and pair.bridge and (split := split_test_rows(fresh, plan.seed)):
        apart = plan.model_copy(update={"evidence": "split"})
        datasets.append(make_dataset(f"{name}, split test", split, apart, pair, context))
    return datasets


def split_test_rows(rows: list[Row], seed: int) -> list[Row]:
    """Rows whose evidence is the sentence that holds the answer, and one that does not."""
    split = []
    for row in rows:
        if not row.task and len(needed_evidence(row)) == 1:
            halves = split_sentences(row, seed) or ()
            if evidence := tuple(half._replace(gold=True) for half in halves):
                split.append(row._replace(evidence=evidence, task=SPLIT_TEST))
    return split


def answer_holder(case: Case) -> str | None:
    """Whose prompt has the answer, where each model has evidence of its own."""
    told, row = case.request.sharer_messages, case.row
    if not told or sum(bool(paragraph.gold) for paragraph in row.evidence) < 2:
        return None
    prompts = told[-1].content, case.request.conversation[-1]["content"]
    sharer, receiver = (contains_answer(prompt, row.answers) for prompt in prompts)
    if sharer == receiver:
        return "both" if sharer else "neither"
    return "sharer" if sharer else "receiver"


def make_dataset(
    name: str, rows: list[Row], plan: AuditPlan, pair: Pair, context: Context
) -> Dataset:
    """A repeated prompt is asked once: its twin's message would be no control."""
    cases: dict[int, Case] = {}
    repeated = too_long = 0
    for row in random.Random(plan.seed).sample(rows, len(rows)):
        if len(cases) == plan.limit:
            break
        case = _case(row, plan, pair)
        key = hash(repr(case.request.sharer_messages or case.request.messages))
        if key in cases:
            repeated += 1
        elif _fits(case.request, pair, context):
            cases[key] = case
        else:
            too_long += 1
    if not cases:
        raise InputError(f"no row of {name} fits in the models' contexts, with a draft and answer")
    if repeated or too_long:
        log.info("%s: passed over %d repeated rows, and %d too long", name, repeated, too_long)
    listed = list(cases.values())
    starts = range(0, max(len(listed) - _LEAST_BLOCK_ROWS + 1, 1), BLOCK_ROWS)
    blocks = [listed[a:b] for a, b in zip(starts, [*starts[1:], None], strict=True)]
    return Dataset(name, blocks, repeated, too_long)


def with_letters(case: Case, tokenizer: ChatTokenizer) -> tuple[ChatRequest, list[int]]:
    """The request whose next token is the letter, and each option's token there."""
    letters = LETTERS[: len(case.row.choices)] if case.by_logits else ""
    spaced = [tokenizer.encode(f" {letter}").ids for letter in letters]
    if all(len(ids) == 1 for ids in spaced):
        return case.request, [ids[0] for ids in spaced]
    *asked, prefix = case.request.messages  # the space is a token of its own
    messages = [*asked, prefix.model_copy(update={"content": f"{prefix.content} "})]
    ids = [tokenizer.encode(letter).ids[-1] for letter in letters]
    return case.request.model_copy(update={"messages": messages}), ids


def _case(row: Row, plan: AuditPlan, pair: Pair) -> Case:
    evidence = plan.evidence if pair.bridge else "both"  # a fuser's models read one prompt
    posed = pose(row, plan.wording[row.kind][0], evidence, plan.seed)
    by_logits = row.kind == "choice" and plan.scoring == "logits"
    prefix = posed.replies[0].prefix if posed.replies else ""
    if row.kind == "choice":
        prefix = (prefix or "The correct answer is") if by_logits else ""
    answered = [{"role": "assistant", "content": prefix}] if prefix else []
    request = {
        "messages": [*posed.messages, *answered],
        "sharer_messages": posed.sharer_messages,
        "continue_final_message": bool(prefix),
        "max_tokens": 1 if by_logits else plan.answer_tokens(row.kind),
        "max_draft_tokens": plan.draft_tokens(row.kind),
        "temperature": 0.0,
        "repetition_penalty": 1.0,
    }
    return Case(row, ChatRequest.model_validate(request), by_logits)


def _fits(request: ChatRequest, pair: Pair, context: Context) -> bool:
    """The longest prompt is text-to-text's, whose draft may take more of the receiver's tokens."""
    draft, answer = request.max_draft_tokens or 0, (request.max_tokens or 0) + len(request.prefix)
    prompts = (
        (pair.sharer, pair.sharer_conversation(request), draft),
        (pair.sharer, request.conversation, 0),
        (pair.receiver, with_draft(request.conversation, "."), draft),
    )
    return all(m.tokenizer.fits(text, context(m) - more - answer) for m, text, more in prompts)
