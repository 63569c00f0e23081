"""A chat in the terminal."""

import argparse
import re
import sys
from contextlib import suppress
from typing import Any

from kvmeld_client import Client, KvmeldError

_HELP = (
    "/evidence TEXT tells the sharer alone, /method NAME changes the method, /clear starts over."
)
_CONTROLS = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f]"
)  # a model could drive the terminal with these


def _show(text: str) -> None:
    print(_CONTROLS.sub("\ufffd", text), end="", flush=True)


def _answer(client: Client, messages: list[dict[str, str]], options: dict[str, Any]) -> str:
    answer, heading = "", ""
    for chunk in client.stream(messages, **options):
        for name, text in ("draft", chunk.draft), ("answer", chunk.text):
            if text and name != heading:
                _show(f"\n{name}: " if heading else f"{name}: ")
                heading = name
            _show(text)
        answer += chunk.text
        if report := chunk.collaboration:
            print(f"\n[{report.method}, {report.timings_ms['total'] / 1000:.2f} s]")
    return answer


def _converse(client: Client, options: dict[str, Any]) -> None:
    history: list[dict[str, str]] = []
    evidence = ""
    while True:
        line = input("> ").strip()
        command, _, rest = line.partition(" ")
        if command == "/evidence":
            evidence = rest
        elif command == "/method":
            options["method"] = rest or None
        elif command == "/clear":
            history, evidence = [], ""
        elif line:
            asked = [*history, {"role": "user", "content": line}]
            told = (
                [*history, {"role": "user", "content": f"{evidence} {line}"}] if evidence else None
            )
            try:
                answer = _answer(client, asked, options | {"sharer_messages": told})
                history, evidence = [*asked, {"role": "assistant", "content": answer}], ""
            except KvmeldError as error:
                _show(f"error: {error}\n")
            except KeyboardInterrupt:
                print("\n[stopped]")


def main() -> None:
    parser = argparse.ArgumentParser(prog="kvmeld-chat", description=__doc__, epilog=_HELP)
    parser.add_argument("--url", help="default: KVMELD_URL, or http://127.0.0.1:8000")
    parser.add_argument("--api-key", help="default: KVMELD_API_KEY")
    parser.add_argument("--model", help="default: the first that is served")
    parser.add_argument("--method")
    parser.add_argument("--max-tokens", type=int)
    parser.add_argument("--draft", dest="return_draft", action="store_true", help="show each draft")
    options = vars(parser.parse_args())
    with Client(options.pop("url"), options.pop("api_key")) as client:
        try:
            options["model"] = options["model"] or client.models()[0].id
        except KvmeldError as error:
            sys.exit(f"error: {error}")
        _show(f"{options['model']}. {_HELP} Ctrl-D leaves.\n")
        with suppress(EOFError, KeyboardInterrupt):
            _converse(client, options)


if __name__ == "__main__":
    main()
