"""The row for unknown ids is trained, on a sample of the known ones."""

import numpy as np
import pytest
import torch

from shardwright.conf.compose import load_config
from shardwright.trainer.data.click.prepared import open_files
from tests.support.commands import summary
from tests.trainer.training import assert_same_run, run, train


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    """5 regulars click 80% of the time and 1,500 visitors 10%, like the held-out newcomers.

    The file is sorted by label, which must not sway the row.
    """
    folder, rng = tmp_path_factory.mktemp("rows"), np.random.default_rng(0)

    def write(name, users, rates):
        labels = rng.random(len(users)) < rates
        rows = sorted(zip(labels.astype(int), users, strict=True))
        lines = [f"{y},u{user},t{user}|all,{-1 - user}\n" for y, user in rows]
        (folder / name).write_text("y,user,tags,key\n" + "".join(lines))

    users = np.concatenate([rng.integers(5, size=6000), 5 + np.arange(3000) // 2])
    write("train.csv", users, np.where(users < 5, 0.8, 0.1))
    write("new.csv", 10_000 + np.arange(2000), 0.1)
    paths = [f"data.path={folder}/train.csv", f"data.eval_path={folder}/new.csv"]
    return ["data=table", "data.label=y", "data.categorical=user", *paths]


def test_each_id_is_hidden_about_once_in_four_epochs(keys):
    more = ["data.categorical=[user,key]", "data.multi_valued=tags"]
    data = open_files(load_config([*keys, *more, "+data.per_column.key.ids=dynamic"]).data)
    rows = np.arange(11_000)
    plain = data.take(rows).ids
    assert (plain[11_000:22_000] < 0).all() and (plain[:9000] > 0).all()
    by_epoch = np.stack([data.take(rows, epoch).ids for epoch in range(4)])
    hidden = by_epoch != plain
    assert (by_epoch[hidden] == 0).all() and hidden.sum(0).max() == 1
    users, dynamic, tags = np.split(hidden.sum(0), [11_000, 22_000])
    assert not dynamic.any() and not users[9000:].any() and not tags[18_000:].any()
    assert users.sum() == pytest.approx(1500 + 6000 / 256, rel=0.07)
    assert tags.sum() == pytest.approx(1500 + 15_000 / 256, rel=0.07)


def test_runs_under_the_earlier_rules_hide_nothing(keys):
    data = open_files(load_config(keys).data, rules=2)
    assert all(data.take(np.arange(9000), epoch).ids.all() for epoch in range(4))


def test_newcomers_are_scored_like_rare_users(pool, keys, tmp_path):
    pool.run(1, run, [*keys, "train.epochs=4", "train.batch_size=512", f"run_dir={tmp_path}/run"])
    assert summary(tmp_path / "run")["eval"]["calibration"] == pytest.approx(1, abs=0.4)


def test_the_row_is_the_same_on_any_number_of_ranks(pool, keys):
    keys = [*keys, "optim.dense.eps=1e-3", "optim.tables.eps=1e-3", "planner.sharding=row_wise"]
    (alone,) = pool.run(1, train, keys)
    sharded = pool.run(3, train, [*keys, "train.accumulation_steps=2"])[0]
    # All held-out rows have the same inputs, so their AUC would only rank the last bit of torch's
    # output layer, which depends on a row's place in its batch.
    del sharded[2]["auc"], alone[2]["auc"]
    assert_same_run(sharded, alone)
    (untrained,) = pool.run(1, train, [*keys, "optim.tables.lr=0"])
    name = "embeddings.tables.user.weight"
    assert not torch.allclose(alone[1][name][0], untrained[1][name][0], atol=1e-4)
