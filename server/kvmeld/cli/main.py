"""The entry point. Commands import what they need when run, so that help is instant."""

import logging
import sys
import threading

import typer
from safetensors import SafetensorError

from kvmeld.cli import adapters, analyze, audit, bench, serve, train
from kvmeld.console import show_logs
from kvmeld_adapters.errors import InputError, describe

log = logging.getLogger(__name__)

app = typer.Typer(
    help="Two frozen language models answer together by passing KV states instead of text.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.callback()(lambda: show_logs())
for command in (
    serve.serve,
    train.train,
    audit.audit,
    analyze.analyze,
    adapters.inspect,
    adapters.convert,
    bench.bench,
):
    app.command()(command)


def _report_thread_error(failure: threading.ExceptHookArgs) -> None:
    """A full disk also fails background threads, such as TensorBoard's writer."""
    if isinstance(failure.exc_value, OSError):
        log.error("A background thread failed: %s", describe(failure.exc_value))
    else:
        threading.__excepthook__(failure)


def main() -> None:
    threading.excepthook = _report_thread_error
    try:
        app(prog_name="kvmeld")
    except (InputError, OSError, SafetensorError) as error:
        sys.exit(f"error: {describe(error)}")
