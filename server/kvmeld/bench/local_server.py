"""`kvmeld serve` as a child process on a free loopback port."""

import os
import re
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import IO, NamedTuple

from kvmeld_adapters.errors import InputError


class LocalServer(NamedTuple):
    url: str
    process: subprocess.Popen[str]


def serve_arguments(flags: Mapping[str, object]) -> list[str]:
    """Settings as `kvmeld serve` takes them."""

    def argument(name: str, value: object) -> str:
        flag = f"--{name.replace('_', '-')}"
        return str(value) if name == "adapter" else flag if value is True else f"{flag}={value}"

    return [argument(name, value) for name, value in flags.items() if value]


@contextmanager
def local_server(*arguments: str, log: IO[str] | None = None) -> Iterator[LocalServer]:
    """Serve with these arguments alone: `KVMELD_*` variables do not apply."""
    command = [sys.executable, "-P", "-m", "kvmeld", "serve", "--port", "0", *arguments]
    environment = {k: v for k, v in os.environ.items() if not k.startswith("KVMELD_")}
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=log, text=True, env=environment
    ) as process:
        try:
            assert process.stdout
            ready = (re.match(r"Ready on (\S+)\. ", line) for line in process.stdout)
            if not (match := next(filter(None, ready), None)):
                raise InputError("the server did not start: see its messages above")
            yield LocalServer(match[1], process)
        finally:
            process.terminate()
