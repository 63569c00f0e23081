"""What kvmeld's processes print: logs and progress, on standard error."""

import json
import logging
from datetime import UTC, datetime

from rich.console import Console
from rich.logging import RichHandler
from rich.progress import MofNCompleteColumn, Progress

console = Console(stderr=True)


class _Text(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = getattr(record, "fields", {}).items()
        return " ".join([super().format(record), *(f"{name}={value}" for name, value in fields)])


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line = {"time": time, "level": record.levelname, "message": super().format(record)}
        return json.dumps(line | getattr(record, "fields", {}))


def show_logs(style: str = "text") -> None:
    handler: logging.Handler = logging.StreamHandler()
    if style == "json":
        handler.setFormatter(_Json())
    elif console.is_terminal:
        handler = RichHandler(console=console, show_path=False, omit_repeated_times=False)
        handler.setFormatter(_Text(datefmt="%X"))
    else:
        handler.setFormatter(_Text("%(asctime)s %(levelname)s %(message)s", datefmt="%X"))
    for package in ("kvmeld", "kvmeld_adapters"):
        logger = logging.getLogger(package)
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(logging.INFO)


def progress(shown: bool = True) -> Progress:
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    return Progress(*columns, console=console, disable=not (shown and console.is_terminal))
