"""What kvmeld's processes print for people: logs and progress, on standard error."""

import logging

from rich.console import Console
from rich.logging import RichHandler
from rich.progress import MofNCompleteColumn, Progress

console = Console(stderr=True)


def show_logs() -> None:
    handler: logging.Handler = (
        RichHandler(console=console, show_path=False, omit_repeated_times=False)
        if console.is_terminal
        else logging.StreamHandler()
    )
    layout = "%(message)s" if console.is_terminal else "%(asctime)s %(levelname)s %(message)s"
    handler.setFormatter(logging.Formatter(layout, datefmt="%X"))
    for package in ("kvmeld", "kvmeld_adapters"):
        logger = logging.getLogger(package)
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(logging.INFO)


def progress(shown: bool = True) -> Progress:
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    return Progress(*columns, console=console, disable=not (shown and console.is_terminal))
