"""Options that several commands share."""

from typing import Annotated, Literal

from typer import Argument, Option

ADAPTER_HELP = "A bundled name, a path, or owner/repo[/subfolder][@revision] on the Hub."

Adapter = Annotated[str, Argument(help=ADAPTER_HELP, metavar="ADAPTER")]
Sharer = Annotated[str | None, Option(help="The sharer: a folder, or owner/name[@revision].")]
Receiver = Annotated[str | None, Option(help="The receiver: a folder, or owner/name[@revision].")]
Device = Annotated[str | None, Option(help="auto (the default), cpu, cuda or cuda:N.")]
Dtype = Annotated[
    Literal["auto", "bfloat16", "float16", "float32"] | None,
    Option(help="auto (the default) is bfloat16 where the hardware has it, else float32."),
]
