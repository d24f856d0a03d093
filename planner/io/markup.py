"""The frame of an HTML page that is one file and fetches nothing, and its tables."""

import base64
import hashlib
from collections.abc import Sequence
from html import escape
from importlib import resources
from typing import NamedTuple


class Number(NamedTuple):
    """A cell that shows `text`, and is sorted by `value`."""

    value: float
    text: str


def page(title: str, *sections: str, with_script: bool = False) -> str:
    """A document around sections that are HTML already. The browser runs no script but page.js."""
    files = resources.files("shardwright.planner.io")
    policy = script = ""
    if with_script:
        code = files.joinpath("page.js").read_text()
        digest = base64.b64encode(hashlib.sha256(code.encode()).digest()).decode()
        allowed = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
        policy = f'<meta http-equiv="Content-Security-Policy" content="{allowed}">'
        script = f"<script>{code}</script>"
    body = "\n".join(sections)
    return (
        f'<!doctype html>\n<html lang="en"><head><meta charset="utf-8">{policy}'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{escape(title)}</title><style>{files.joinpath('page.css').read_text()}</style>"
        f"</head>\n<body><h1>{escape(title)}</h1>\n{body}\n{script}</body></html>\n"
    )


def grid(
    titles: Sequence[str], rows: Sequence[Sequence[str | Number]], wide: int | None = None
) -> str:
    """A table of cells that are HTML already. Column `wide` takes the spare width."""
    header = ""
    for column, title in enumerate(titles):
        if column == wide:
            header += f"<th class=wide>{title}</th>"
        elif rows and isinstance(rows[0][column], Number):
            header += f"<th class=number>{title}</th>"
        else:
            header += f"<th>{title}</th>"
    body = "".join(f"<tr>{''.join(map(_cell, row))}</tr>\n" for row in rows)
    table = f"<table><thead><tr>{header}</tr></thead><tbody>{body}</tbody></table>"
    return f"<div class=scroll>{table}</div>"


def _cell(cell: str | Number) -> str:
    if isinstance(cell, Number):
        return f"<td class=number data-value={cell.value}>{cell.text}</td>"
    return f"<td>{cell}</td>"


def bar(*segments: tuple[str, float, str]) -> str:
    """Each segment has a CSS class, its share of the width, and a hint."""
    pieces = (
        f'<i class="{escape(kind)}" style="width:{share:.2%}" title="{escape(hint)}"></i>'
        for kind, share, hint in segments
        if share
    )
    return f"<div class=bar>{''.join(pieces)}</div>"
