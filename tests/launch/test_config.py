"""Overrides become a config, and a mistake in one is refused with its fix."""

import json

import pytest

from shardwright import ShardwrightError
from shardwright.conf.compose import load_config
from shardwright.conf.keys import options


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optim.tabels.lr=1", "Did you mean 'optim.tables.lr'"),
        ("+train.epoch=2", "Did you mean 'train.epochs'"),
        ("batch_size=2", "Did you mean 'train.batch_size'"),
        ("data.path=x", "only with data=avazu or data=criteo or data=interactions or data=table"),
        ("model=bert", "model=bert and data=text go together"),
        ("train.dense_precision=bf16", "needs train.precision=bf16"),
        ("data=tabel", "Did you mean 'table'"),
        ("+experiment=bench_kagle", "Did you mean 'bench_kaggle'"),
        ("experiment=bench_kaggle", r"\+experiment=NAME"),
        ("data=table", "data.path is needed"),
        ("train.batch_size=0", "train.batch_size=0 is not valid"),
        ("data.eval_fraction=1.5", "data.eval_fraction=1.5 is not valid"),
        ("optim.dense.lr=nan", "optim.dense.lr=nan is not valid"),
        ("planner.sharding=rows", "row_wise"),
        ("cluster.memory_per_rank=lots", "'lots' is not a size"),
        ("seed=[", "cannot read the overrides"),
        ("seed", "cannot read the overrides"),
    ],
)
def test_refusals_name_the_key(override, message):
    with pytest.raises(ShardwrightError, match=message):
        load_config([override])


@pytest.mark.parametrize(
    ("size", "expected"), [("16GiB", 2**34), ("1.5GB", 15 * 10**8), ("1e9", 10**9)]
)
def test_a_size_is_read_in_bytes(size, expected):
    assert load_config([f"cluster.memory_per_rank={size}"]).cluster.memory_per_rank == (expected,)


@pytest.mark.parametrize("preset", [name for name in options("experiment") if "bench" in name])
def test_presets_have_the_published_shapes(preset, shared):
    def column(workload, key):
        tables = json.loads((shared / f"workloads/{workload}.json").read_text())["tables"]
        return tuple(table[key] for table in tables)

    data = load_config([f"+experiment={preset}"]).data
    assert data.table_rows == column("criteo_kaggle", "rows")
    multihot = preset == "bench_multihot"
    assert data.ids_per_sample == (column("mlperf_dlrm_dcnv2", "pooling") if multihot else (1,))


TABLE = ["data=table", "data.path=x", "data.label=y"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (
            "data.path=a,b.csv",
            "write \"data.path='a,b.csv'\". For several files, give their folder",
        ),
        ("data.categorical=a,b", r"write 'data.categorical=\[a,b\]'"),
        ("+data.per_column.x.typo=1", "unknown key 'data.per_column.x.typo'. Choose from: ids, "),
        ("+optim.per_table.a:b={beta:1}", "key 'optim.per_table.a:b.beta'. Did you mean 'betas'"),
        ("data.per_column.a:b.ids=hash", r"with a plus: \+data.per_column.a:b.ids="),
        ("+data.per_column.a b.buckets=1", "data.per_column.a b.buckets=1 is not valid"),
    ],
)
def test_refusals_give_the_fix_for_that_mistake(override, message):
    with pytest.raises(ShardwrightError, match=message):
        load_config([*TABLE, override])


@pytest.mark.parametrize("name", ["user_id:token", "a.b", "größe in cm"])
def test_any_header_can_be_named_in_an_override(name):
    config = load_config(
        [
            *TABLE,
            f"data.categorical=[{name},z]",
            f"+data.per_column={{z:{{min_count:3}},{name}:{{ids:hash}}}}",
            f"+data.per_column.{name}.max_table_rows=9",
            f"+optim.per_table.{name}={{lr:0.5}}",
            f"+checkpoint.tables.{name}=first.npy",
        ]
    )
    assert config.data.categorical == (name, "z") and list(config.data.per_column) == ["z", name]
    override = config.data.per_column[name]
    assert (override.ids, override.max_table_rows) == ("hash", 9)
    table = name.replace(".", "_")
    assert config.optim.per_table[table].lr == 0.5
    assert config.checkpoint.tables == {table: "first.npy"}


def test_names_and_paths_need_no_quotes():
    keys = ["data.path=März (1).csv", "data.label=y", "data.numeric=[größe, b]", "data.separator=;"]
    data = load_config(["data=table", *keys]).data
    assert (data.path, data.numeric, data.separator) == ("März (1).csv", ("größe", "b"), ";")


def test_a_file_of_tables_is_planned_at_a_presets_batch_size():
    assert load_config(["planner.tables=t.csv"]).planner.batch_per_rank == 512
    config = load_config(["planner.tables=t.csv", "+experiment=criteo_kaggle"])
    assert (config.planner.batch_per_rank, config.train.batch_size) == (None, 2048)


def test_a_gpu_is_called_cuda():
    with pytest.raises(ShardwrightError, match=r"cluster\.device=gpu: .* cuda"):
        load_config(["cluster.device=gpu"])
