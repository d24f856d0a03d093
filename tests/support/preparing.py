"""Prepares click data in this process, which is far quicker than starting workers."""

import csv
import functools
import io
import json
import tempfile
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter

from shardwright.conf.compose import load_config
from shardwright.conf.data_schema import AnyClickFiles
from shardwright.trainer.data.click.encode.vocabulary import read_vocabulary
from shardwright.trainer.data.click.encode.worker import encode
from shardwright.trainer.data.click.prepared import PreparedClicks, order_for
from shardwright.trainer.data.click.rules import LATEST
from shardwright.trainer.data.prepare import task_queue


@functools.cache
def _defaults(name):
    overrides = [f"data={name}", "data.path=x"]
    if name == "table":
        overrides.append("data.label=y")
    return vars(load_config(overrides).data)


def prepare(folder, content, name="table", reuse=None, rules=LATEST, **keys):
    """`content` is that of one file, or a path."""
    home = Path(tempfile.mkdtemp(dir=folder))
    if isinstance(content, Path):
        path = content
    else:
        path = home / "input"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    config = TypeAdapter(AnyClickFiles).validate_python(
        _defaults(name) | keys | {"path": str(path)}
    )
    request, files = order_for(config, reuse, rules)
    task_queue.run(encode, [json.loads(json.dumps(request)), files], home / "prepared")
    return PreparedClicks(home / "prepared")


def said(data):
    """The text that describes the prepared data to its user."""
    return (data.folder / "summary.txt").read_text()


def vocabularies(data):
    """Each table's ids from row 1 on, by the table's name."""
    return {
        name: read_vocabulary(data.folder, number).to_pylist()
        for number, name in enumerate(data.shape.tables)
        if (data.folder / f"vocabulary_{number}.arrow").exists()
    }


def all_rows(data):
    return data.take(np.arange(data.shape.train_rows + data.shape.eval_rows))


def as_csv(columns):
    """The text of a file with these columns, which are lists by name. None is an empty cell."""
    text = io.StringIO()
    csv.writer(text).writerows([columns, *zip(*columns.values(), strict=True)])
    return text.getvalue()
