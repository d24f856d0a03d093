"""Small logs of users and items, and their preparation in this process."""

import json
import random
import tempfile
from pathlib import Path

import numpy as np

from shardwright.conf.compose import load_config
from shardwright.trainer.data.click.rules import LATEST
from shardwright.trainer.data.interactions.files import PARTS, read_ids
from shardwright.trainer.data.interactions.lists import Lists
from shardwright.trainer.data.interactions.log import InteractionLog
from shardwright.trainer.data.interactions.opening import order_for_log
from shardwright.trainer.data.interactions.prepare.worker import build
from shardwright.trainer.data.prepare import task_queue

COLUMNS = "user_id", "item_id", "time", "age", "tags", "price"
FEATURES = [
    "data.user_features=[age]",
    "data.item_features=[tags,price]",
    "data.numeric=[price]",
]


def walks(users=60, items=50, lengths=(1, 12), seed=0):
    """Rows in which each user walks along the items in short steps, so that the next is known."""
    rng = random.Random(seed)
    rows = []
    for user in range(users):
        item = rng.randrange(items)
        for time in range(rng.randint(*lengths)):
            item = (item + rng.randint(1, 2)) % items
            tags = "|".join(f"t{item % n}" for n in (3, 5)[: item % 3])
            rows.append((f"u{user}", f"i{item}", time, 20 + user % 4, tags, 1.5 * item))
    return rows


def write_log(path, rows, columns=COLUMNS):
    lines = [columns[: len(rows[0])], *rows]
    Path(path).write_text("".join(",".join(map(str, line)) + "\n" for line in lines))
    return path


def settings(path, model, *more):
    return ["data=interactions", f"data.path={path}", "data.time=time", f"model={model}", *more]


def prepare(folder, config):
    """`config` is the config's `data`, or overrides."""
    if isinstance(config, list):
        config = load_config(["data=interactions", "model=two_tower", *config]).data
    request, files = order_for_log(config, LATEST, sequential=False)
    target = Path(tempfile.mkdtemp(dir=folder)) / "prepared"
    task_queue.run(build, [json.loads(json.dumps(request)), files], target)
    return InteractionLog(target)


def ids_of(log, side):
    count = getattr(log.meta, f"{side}s").count
    return read_ids(log.folder / f"{side}_ids.arrow", np.arange(count))


def as_lists(lists):
    return [part.tolist() for part in np.split(lists.values, lists.lengths.cumsum())[:-1]]


def parts_by_user(log):
    """Each user's training, validation and held-out items. One outside the catalogue is None."""
    items = [*ids_of(log, "item"), None]
    parts = [as_lists(Lists.of_spans(log.events, log.starts(p), log.starts(p + 1))) for p in PARTS]
    return {
        user: tuple([items[item] for item in part[number]] for part in parts)
        for number, user in enumerate(ids_of(log, "user"))
    }
