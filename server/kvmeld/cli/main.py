"""The entry point. Commands import what they need when run, so that help is instant."""

import sys

import typer

from kvmeld.cli import adapters, analyze, audit, bench, serve, train
from kvmeld.console import show_logs
from kvmeld_adapters.errors import InputError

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


def main() -> None:
    try:
        app(prog_name="kvmeld")
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")
