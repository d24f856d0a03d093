"""Whole numbers as ids, as numbers or as both, and numbers beside their buckets."""

import numpy as np
import pytest

from shardwright.conf.compose import load_config
from shardwright.errors import ShardwrightError
from shardwright.trainer.data.click.prepared import config_of, order_for
from shardwright.trainer.data.files import Reuse
from tests.support.preparing import all_rows, as_csv, prepare, said

ROWS = 4000


def whole_numbers():
    rng = np.random.default_rng(0)
    popular = rng.zipf(1.3, ROWS) % 600
    return {
        "y": rng.integers(2, size=ROWS),
        "renumbered": rng.permutation(600)[np.unique(popular, return_inverse=True)[1]],
        "first_seen": np.repeat(np.arange(400), np.tile([1, 2, 30, 1, 16], 80)),
        "sparse": rng.choice(rng.integers(10**5, 10**6, 150), ROWS),
        "scattered": rng.choice(rng.integers(10**6, size=ROWS), ROWS),
        "age": rng.normal(45, 12, ROWS).clip(18).astype(int),
        "income": rng.lognormal(9, 0.5, ROWS).astype(int),
        "change": rng.normal(0, 15, ROWS).astype(int),
        "num_visits": rng.poisson(20, ROWS),
        "slot": rng.integers(3, size=ROWS),
        "affinity": rng.poisson(0.02, ROWS).astype(float),
    }


def test_whole_numbers_get_their_roles_from_their_values(tmp_path):
    data = prepare(tmp_path, as_csv(whole_numbers()), label="y")
    roles = data.encoding.roles
    assert roles.categorical == ("renumbered", "first_seen", "sparse", "scattered", "age", "slot")
    assert roles.numeric[-6:] == (
        "scattered",
        "age",
        "income",
        "change",
        "num_visits",
        "affinity",
    )
    assert "first_seen" not in roles.numeric
    assert "Taken for numbers, since their values seldom recur: income" in said(data)


def test_a_run_under_the_second_rules_keeps_its_roles(tmp_path):
    roles = prepare(tmp_path, as_csv(whole_numbers()), label="y", rules=2).encoding.roles
    assert roles.categorical == ("slot", "affinity")


CONTENT = "y,code,price\n1,3,1\n0,5,2\n1,3,3\n0,9,4\n"
KEYS = {"label": "y", "eval_fraction": 0, "transform": "none"}


def test_a_column_enters_as_a_number_an_id_and_buckets(tmp_path):
    keys = KEYS | {"numeric": ["code", "price"], "categorical": "code", "buckets": 2}
    data = prepare(tmp_path, CONTENT, **keys)
    assert list(data.shape.tables) == ["code", "code_buckets", "price_buckets"]
    rows = all_rows(data)
    codes, code_buckets, price_buckets = rows.ids.reshape(3, 4).tolist()
    assert codes[0] == codes[2] and len(set(codes)) == 3
    assert (code_buckets, price_buckets) == ([1, 2, 1, 2], [1, 1, 2, 2])
    assert rows.numeric[:, 0] == pytest.approx(np.array([-2, 0, -2, 4]) / 6**0.5)
    scored = prepare(tmp_path, "y,code,price\n0,9,4\n", reuse=Reuse(data.folder, True), **keys)
    assert all_rows(scored).ids.tolist() == [codes[3], 2, 2]
    with pytest.raises(ShardwrightError, match="other columns than the earlier run's"):
        prepare(tmp_path, CONTENT, reuse=Reuse(data.folder), **keys | {"buckets": None})


def test_a_number_is_never_its_own_row(tmp_path):
    keys = KEYS | {"numeric": "code", "categorical": ["code", "price"], "ids": "identity"}
    code, price = prepare(tmp_path, CONTENT.replace("9", "-1"), **keys).shape.features
    assert (code.rows, price.rows) == (4, 5)


@pytest.mark.parametrize(
    ("entry", "table", "numbers"),
    [({"buckets": 2}, "price", 0), ({"buckets": 2, "keep_value": True}, "price_buckets", 1)],
)
def test_a_columns_own_buckets_replace_its_value_unless_it_is_kept(entry, table, numbers, tmp_path):
    shape = prepare(tmp_path, CONTENT, numeric="price", per_column={"price": entry}, **KEYS).shape
    assert (list(shape.tables), shape.numeric) == ([table], numbers)


def test_later_keys_stay_out_of_the_caches_key_at_their_defaults():
    keys = ["data=table", f"data.path={__file__}", "data.label=y", "+data.per_column.a={ids:hash}"]
    config = load_config(keys).data
    request, _ = order_for(config, None, rules=2)
    assert " ".join(request["config"]) == (
        "path eval_path eval_fraction cache_dir name ids min_count max_table_rows eviction "
        "transform per_column skip_malformed label label_threshold weight categorical "
        "multi_valued numeric ignore columns separator value_separator"
    )
    assert " ".join(request["config"]["per_column"]["a"]) == (
        "ids min_count max_table_rows eviction table value_separator transform buckets"
    )
    assert (request["version"], request["config"]["label"]) == (2, "y")
    assert vars(config_of(request)) == vars(config) | {"path": ""}
