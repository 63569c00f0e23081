"""The bundled bridge, served over HTTP on its real models."""

import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import httpx
import pytest

from kvmeld.bench.local_server import local_server
from kvmeld_adapters.checkpoints.load import load_adapter
from kvmeld_adapters.checkpoints.scores import read_scores
from kvmeld_adapters.references import BUNDLED
from served import post, serving
from support import user

FACTS = [
    ("The parcel is in locker nine.", "Where is the parcel?", "nine"),
    ("The meeting is on Thursday.", "When is the meeting?", "thursday"),
    ("Maria's car is purple.", "What colour is Maria's car?", "purple"),
    ("The spare key is under the flowerpot.", "Where is the spare key?", "flowerpot"),
    ("Our dog is called Biscuit.", "What is our dog called?", "biscuit"),
    (
        "The train leaves from platform twelve.",
        "Which platform does the train leave from?",
        "twelve",
    ),
    ("The conference will be held in Lisbon.", "Where will the conference be held?", "lisbon"),
    ("The soup of the day is pumpkin.", "What is the soup of the day?", "pumpkin"),
    ("The report was written by Henrik.", "Who wrote the report?", "henrik"),
    ("The door code is 472.", "What is the door code?", "472"),
]


@pytest.mark.parametrize(("name", "megabytes"), [("smollm2", 40), ("smollm2-c2c", 10)])
def test_each_opens_with_its_audit_and_is_small(name, megabytes):
    assert "SmolLM2" in load_adapter(name).config.receiver.name
    assert read_scores(BUNDLED / name).weights_sha256
    assert sum(path.stat().st_size for path in (BUNDLED / name).iterdir()) < megabytes * 10**6


def text_of(reply):
    return reply["choices"][0]["message"]["content"]


@pytest.mark.real_models
@pytest.mark.any_engine
def test_a_fact_reaches_the_answer_whichever_model_is_told_it(engine_name):
    def recalled(method, holder, other):
        bodies = [
            {"method": method, "max_tokens": 24, "max_draft_tokens": 24}
            | {holder: user(f"{fact} {question}"), other: user(question)}
            for fact, question, _ in FACTS
        ]
        replies = zip(FACTS, pool.map(partial(post, client), bodies), strict=True)
        return sum(word in text_of(reply).lower() for (*_, word), reply in replies)

    with (
        local_server("--engine", engine_name, "--eager") as server,  # the long tests compile
        httpx.Client(base_url=server.url, timeout=600, trust_env=False) as client,
        ThreadPoolExecutor(len(FACTS)) as pool,
    ):
        assert recalled("draft_kv", "sharer_messages", "messages") >= 8
        assert recalled("receiver_only", "sharer_messages", "messages") == 0
        assert recalled("draft_kv", "messages", "sharer_messages") >= 8


NAME_OR_NUMBER = re.compile(r"\b[A-Z\d](?:\w|[.,]\d)*")
TOPICS = ["Sputnik 1", "the Battle of Waterloo", "Rosalind Franklin", "Mount Aconcagua"]
TOPICS += ["the Suez Canal", "Emmy Noether", "Pink Floyd", "Angkor Wat", "Wangari Maathai", "Oslo"]
CHATS = [
    ["Good evening! Anything fun to talk about?"],
    ["Why does the moon have phases?"],
    ["Give me a simple recipe for tomato soup."],
    ["Write a short email asking my manager for Friday off."],
    ["Write a Python function that merges two sorted lists."],
    ["Write a SQL query for the average salary in each department."],
    ["How do I find large files on Linux?"],
    ["Write a JavaScript function that debounces another function."],
    ["A shirt costs $24 and is 15% off. What do I pay?"],
    ["Write a four-line poem about the sea."],
    ["Translate into French: I would like a table for two, please."],
    ["Plan a weekend in Edinburgh."],
    ["What is the difference between a virus and a bacterium?"],
    ["Give me a JSON object for a book, with its title, author and year."],
    ["I can't sleep before exams. Any advice?"],
    ["Tell me a story about a fox who learns to sail."],
    ["What is the capital of Australia?", "Canberra.", "And when was it founded?"],
    ["My name is Priya and I have two cats.", "Nice to meet you!", "Suggest names for my pets."],
    ["Write a loop that prints 1 to 5.", "for i in range(1, 6): print(i)", "Now do it in Rust."],
    [
        "I want to run.",
        "Start slowly.",
        "I tried, and my knees hurt.",
        "Rest them.",
        "For how long?",
    ],
]


@pytest.fixture(scope="module")
def ask_bundled():
    with serving() as client, ThreadPoolExecutor(32) as pool:
        yield lambda bodies: list(pool.map(partial(post, client), bodies))


@pytest.mark.long
@pytest.mark.xfail(strict=True, reason="the bundled bridge loses its place in long lists")
def test_everyday_answers_stop_and_keep_the_drafts_names_and_numbers(ask_bundled):
    """It prints every answer beside the receiver's own, to be read."""
    roles = ("user", "assistant")
    chats = CHATS + [[f"Give the key names, dates and figures of {topic}."] for topic in TOPICS]
    bodies = [
        {"messages": [{"role": roles[i % 2], "content": text} for i, text in enumerate(chat)]}
        | {"return_draft": True, "max_tokens": 640, "temperature": 0}
        for chat in chats
    ]
    helped = ask_bundled(bodies)
    alone = ask_bundled([body | {"method": "receiver_only"} for body in bodies])
    kept = wanted = 0
    for chat, reply, own in zip(chats, helped, alone, strict=True):
        draft = reply["collaboration"]["draft"]
        print(f"=== {chat[-1]}\n{draft}\n--- pair\n{text_of(reply)}\n--- alone\n{text_of(own)}")
        names = set(NAME_OR_NUMBER.findall(draft.rpartition(" ")[0]))  # less a word cut short
        kept += len(names & set(NAME_OR_NUMBER.findall(text_of(reply))))
        wanted += len(names)
    stopped = [
        sum(r["choices"][0]["finish_reason"] == "stop" for r in rs) for rs in (helped, alone)
    ]
    print(f"{kept} of {wanted} names and numbers are kept; pair and receiver stop in {stopped}")
    assert kept >= 0.9 * wanted and stopped[0] >= stopped[1]
