"""Options that several commands share."""

from typing import Annotated

from typer import Argument, Option

from kvmeld import settings

ADAPTER_HELP = "A bundled name, a path, or owner/repo[/subfolder][@revision] on the Hub."
MODEL_HELP = "A folder, or owner/name[@revision] on the Hub."
DEVICE_HELP = "auto, cpu, cuda or cuda:N."
DTYPE_HELP = "auto is bfloat16 where the hardware has it, else float32."

Adapter = Annotated[str, Argument(help=ADAPTER_HELP)]
Model = Annotated[str | None, Option(help=MODEL_HELP)]
Device = Annotated[str, Option(help=DEVICE_HELP)]
Dtype = Annotated[settings.Dtype, Option(help=DTYPE_HELP)]
