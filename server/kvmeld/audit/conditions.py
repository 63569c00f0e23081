"""One block of rows under every condition. Each draft is made once."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from kvmeld.audit.adapter_only import AdapterOnly
from kvmeld.audit.backend import Answer, Backend
from kvmeld.audit.cases import Case, answer_holder, with_letters
from kvmeld.audit.metrics import grade
from kvmeld.audit.plan import AuditPlan
from kvmeld.methods.pair import Pair
from kvmeld.methods.route import PROBE_TOKENS, confidence
from kvmeld.methods.turn import Control
from kvmeld.request import ChatRequest, Method
from kvmeld_adapters.data.choices import find_choice
from kvmeld_adapters.data.derangement import derangement
from kvmeld_adapters.messages import Ask, Message, MessageStore

Json = dict[str, Any]

_DONORS = 5
_TEXT_CONDITIONS = ("t2t", "sharer_only")  # which use a draft even beside a fuser
_SHOWN_CHARACTERS = 1200  # of a prompt, in the results


class Conditions:
    def __init__(
        self,
        pair: Pair,
        plan: AuditPlan,
        backend: Backend,
        store: MessageStore,
        adapter_only: AdapterOnly | None,
    ) -> None:
        self._pair, self._plan, self._backend = pair, plan, backend
        self._store, self._adapter_only = store, adapter_only

    def run(self, cases: list[Case]) -> list[Json]:
        """A result for each row. Seconds are its share of the batch, with its draft's if used."""
        pair, own = self._pair, self._pair.methods[0]
        drafts, sent, draft_seconds = self._draft(cases)
        said = [pair.sharer.tokenizer.decode(draft.ids) for draft in drafts]
        rows, asked = range(len(cases)), [with_letters(c, pair.receiver.tokenizer) for c in cases]
        step = derangement(len(cases), self._plan.seed)
        donors = [[step[row]] for row in rows]  # further donors lie further along the same cycle
        for _ in range(min(_DONORS, len(cases) - 1) - 1):
            donors = [[*each, step[each[-1]]] for each in donors]

        def ask(method: Method, control: Callable[[int], Control], **changes: Any) -> list[Answer]:
            if method == "c2c":
                changes["sharer_messages"] = None
            changes["method"] = method
            return self._backend.answer(
                [
                    (request.model_copy(update=changes), control(row)._replace(score=letters))
                    for row, (request, letters) in enumerate(asked)
                ]
            )

        def from_rows(chosen: Sequence[int]) -> Control:
            if pair.bridge:
                return Control(sent[chosen[0]])
            return Control(donors=[cases[row].request.conversation for row in chosen])

        runs: dict[str, Callable[[], list[Answer]]] = {
            "matched": lambda: ask(own, lambda row: Control(sent[row])),
            "receiver_only": lambda: self._receiver_only(asked),
            "sharer_only": lambda: self._sharer_only(cases, said),
            "t2t": lambda: ask("t2t", lambda row: Control(drafts[row])),
        }
        if len(cases) > 1:
            runs["deranged"] = lambda: ask(own, lambda row: from_rows(donors[row][:1]))
            runs["adapter_only"] = lambda: (
                self._adapter_only(asked, sent, donors)
                if self._adapter_only
                else ask(own, lambda row: from_rows(donors[row]))
            )
        results = [_describe(*each) for each in zip(cases, said, strict=True)]
        for condition, run in runs.items():
            began, answers = time.perf_counter(), run()
            seconds = (time.perf_counter() - began) / len(cases)
            drafted = condition != "receiver_only" if pair.bridge else condition in _TEXT_CONDITIONS
            for row, (result, answer) in enumerate(zip(results, answers, strict=True)):
                if answer.overflowed:  # it has no score, and the summary counts it
                    continue
                result["conditions"][condition] = grade(cases[row].row, answer, self._plan) | {
                    "seconds": seconds + (draft_seconds[row] if drafted else 0),
                    "prompt_tokens": answer.prompt_tokens,
                    "draft_tokens": len(drafts[row].ids) if drafted else 0,
                    "answer_tokens": answer.answer_tokens,
                }
                if condition == "sharer_only":  # most of its answers are text
                    result["conditions"][condition].pop("gold_loss", None)
                if condition == "matched" and drafted and not cases[row].by_logits:
                    result["equals_draft"] = _is_draft(cases[row], answer, said[row])
                if condition == "receiver_only":
                    result["confidence"] = confidence(answer.logprobs)
        return results

    def _draft(self, cases: list[Case]) -> tuple[list[Message], list[Message], list[float]]:
        """The drafts, the messages that a bridge sends, and the seconds that each draft took."""
        pair, store = self._pair, self._store
        bridge = pair.bridge.adapter if pair.bridge else None
        layers = bridge.sharer_layers if bridge else []
        told = (pair.sharer_conversation(case.request) for case in cases)
        prompts = [tuple(pair.sharer.tokenizer.render(messages).ids) for messages in told]
        caps = [case.request.max_draft_tokens or 0 for case in cases]
        asks = [Ask(prompt, None, cap) for prompt, cap in zip(prompts, caps, strict=True)]
        if bridge and bridge.config.source == "prompt":
            drafts, sent = store.get(asks, []), store.get([Ask((), p) for p in prompts], layers)
        else:
            drafts = sent = store.get(asks, layers)
        return drafts, sent, [store.seconds[ask] for ask in asks]

    def _receiver_only(self, asked: list[tuple[ChatRequest, list[int]]]) -> list[Answer]:
        """It writes at least the tokens by which `route` would judge its confidence."""
        requests = []
        for request, letters in asked:
            most = PROBE_TOKENS if letters else request.max_tokens
            changes = {"method": "receiver_only", "max_tokens": most}
            requests.append(
                (request.model_copy(update=changes), Control(score=letters, scored=True))
            )
        return self._backend.answer(requests)

    def _sharer_only(self, cases: list[Case], said: list[str]) -> list[Answer]:
        """Its draft is its answer, where that answers what the receiver was asked."""
        answers, requests, sharer = [], {}, self._pair.sharer.tokenizer
        for row, (case, text) in enumerate(zip(cases, said, strict=True)):
            prompt = sharer.render(self._pair.sharer_conversation(case.request)).ids
            answers.append(Answer(text, prompt_tokens=len(prompt)))
            request, letters = with_letters(case, sharer)
            side_question = bool(request.sharer_messages) and not self._pair.bridge
            unanswered = not find_choice(text, case.row.choices) if letters else request.prefix
            if side_question or unanswered:
                changes: Json = {"sharer_messages": None} if side_question else {}
                request = request.model_copy(update=changes | {"method": "sharer_only"})
                requests[row] = request, Control(score=letters)
        for row, answer in zip(requests, self._backend.answer([*requests.values()]), strict=True):
            answers[row] = answer
        return answers


def _is_draft(case: Case, answer: Answer, draft: str) -> bool:
    """Whether the answer is the draft word for word, with its prefix or without."""
    forms = answer.text, case.request.prefix + answer.text
    return bool(draft.strip()) and any(form.split() == draft.split() for form in forms)


def _describe(case: Case, said: str) -> Json:
    row, request = case.row, case.request
    told = request.sharer_messages
    return {
        "kind": row.kind,
        "task": row.task,
        "words": len(row.question.split()),
        "prompt": request.conversation[-1]["content"][-_SHOWN_CHARACTERS:],
        "sharer_prompt": told[-1].content[-_SHOWN_CHARACTERS:] if told else None,
        "answer": row.answers[0][:_SHOWN_CHARACTERS],
        "holder": answer_holder(case),
        "draft": said,
        "conditions": {},
    }
