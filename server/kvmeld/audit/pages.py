"""Self-contained HTML pages with plots."""

import base64
import io
import json
from pathlib import Path
from typing import Any

import jinja2
from matplotlib import rc_context
from matplotlib.figure import Figure

from kvmeld_adapters.files import replacing


def _inline(figure: Figure) -> str:
    svg = io.BytesIO()
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(svg, format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"


def write_page(out: Path, name: str, data: dict[str, Any], **context: Any) -> None:
    """Write `data` as `name`.json, and the template of that name as `name`.html."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("kvmeld.audit"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    templates.filters["inline"] = _inline
    texts = {
        "json": json.dumps(data, ensure_ascii=False, indent=2, allow_nan=False) + "\n",
        "html": templates.get_template(f"{name}.html").render(data | context),
    }
    for suffix, text in texts.items():
        with replacing(out / f"{name}.{suffix}") as partial:
            partial.write_text(text, encoding="utf-8")
