"""Self-contained pages: pictures are embedded, nothing is fetched, and all text is escaped."""

import base64
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from unshaken.progress import duration

MARK = b'<meta name="generator" content="unshaken">'


def render(template: str, **values: Any) -> str:
    templates = Environment(
        loader=PackageLoader("unshaken.reports", "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
    )
    templates.filters |= {"percent": "{:.1%}".format, "count": "{:,}".format}
    templates.filters |= {"duration": duration, "embedded": _embedded}
    return templates.get_template(f"{template}.html.jinja").render(**values)


def is_ours(path: Path) -> bool:
    """Return whether this package generated the page, in which case it may be replaced."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return MARK in file.read(1000)


def _embedded(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
