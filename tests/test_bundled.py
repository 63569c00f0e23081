"""The bundled bridge, served over HTTP on its real models."""

import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from difflib import SequenceMatcher
from functools import partial

import httpx
import pytest

from kvmeld.bench.local_server import local_server
from kvmeld_adapters.checkpoints.load import load_adapter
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


@pytest.mark.parametrize("name", ["smollm2", "smollm2-c2c"])
def test_each_opens_and_is_under_ten_megabytes(name):
    assert load_adapter(name).config.receiver.name.endswith("135M-Instruct")
    assert sum(path.stat().st_size for path in (BUNDLED / name).iterdir()) < 10**7


@pytest.mark.real_models
@pytest.mark.any_engine
def test_a_private_fact_reaches_the_answer(engine_name):
    def recalled(method):
        count = 0
        for fact, question, word in FACTS:
            body = {"model": "smollm2", "method": method, "max_tokens": 48}
            body |= {"messages": user(question), "sharer_messages": user(f"{fact} {question}")}
            answer = client.post("/v1/collaborate", json=body).json()
            count += word in answer["choices"][0]["message"]["content"].lower()
        return count

    with (
        local_server("--engine", engine_name, "--eager") as server,  # the long tests compile
        httpx.Client(base_url=server.url, timeout=600, trust_env=False) as client,
    ):
        assert recalled("draft_kv") >= 8
        assert recalled("receiver_only") == 0


TOPICS = (
    "Sputnik 1, the Battle of Waterloo, Rosalind Franklin, the Taj Mahal, Mount Aconcagua, Alan "
    "Turing, the Hindenburg, the 2012 Olympics, Diego Rivera, the Suez Canal, Neptune, Saladin, "
    "the Marshall Plan, Emmy Noether, Lake Titicaca, Pink Floyd, Fukushima, Rembrandt, the Treaty "
    "of Versailles, Serena Williams, Angkor Wat, Rachmaninoff, the Hubble telescope, Wangari "
    "Maathai, the Golden Gate Bridge, Vesuvius, Grace Hopper, the Orient Express, Hatshepsut, Oslo"
)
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

        def ask(conversations, **options):
            bodies = [{"messages": each, "return_draft": True} | options for each in conversations]
            return [
                (answer["collaboration"], answer["choices"][0])
                for answer in pool.map(partial(post, client), bodies)
            ]

        yield ask


@pytest.mark.long
def test_names_and_numbers_come_through_uncorrupted(ask_bundled):
    """Each word with a capital or a digit counts. Those of the answer must be in the draft."""
    asked = [user(f"Give the key names, dates and figures of {t}.") for t in TOPICS.split(", ")]
    said, wanted, same = Counter(), Counter(), 0
    for index, (report, choice) in enumerate(ask_bundled(asked, max_draft_tokens=100)):
        same += choice["message"]["content"] == report["draft"]
        for counter, text in (said, choice["message"]["content"]), (wanted, report["draft"]):
            counter.update((index, w) for w in re.findall(r"\b[A-Z\d](?:\w|[.,]\d)*", text))
    right = (said & wanted).total()
    print(
        f"{right} of {said.total()} are right; the drafts have {wanted.total()}; {same} are whole"
    )
    assert right >= 0.95 * max(said.total(), wanted.total())


@pytest.mark.long
def test_everyday_answers_follow_their_drafts_and_stop(ask_bundled):
    roles, good = ("user", "assistant"), []
    chats = [[{"role": roles[i % 2], "content": t} for i, t in enumerate(chat)] for chat in CHATS]
    for report, choice in ask_bundled(chats):
        answer, draft = choice["message"]["content"], report["draft"]
        print(f"--- {report['draft_tokens']} tokens, the same: {answer == draft}\n{answer}")
        stopped = choice["finish_reason"] == "stop" or report["draft_tokens"] == 512
        good.append(stopped and SequenceMatcher(None, answer, draft, autojunk=False).ratio() > 0.9)
    assert all(good)
