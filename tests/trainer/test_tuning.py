"""The parts of `tune` that need no Optuna: the validation split and the space."""

import numpy as np
import pytest

from shardwright import ShardwrightError
from shardwright.conf.compose import given_keys, load_config
from shardwright.conf.overrides import key_of
from shardwright.trainer.catalogue import load_task_spec
from shardwright.trainer.tuning.space import space_for
from shardwright.trainer.tuning.split import cut
from tests.support.forks import script
from tests.support.marks import slow


def write(path, numbers):
    """Each row's number is its id, its time and its price."""
    rows = "".join(f"{n % 2},u{n},{n},{n}\n" for n in numbers)
    path.write_text("label,user,time,price\n" + rows)


def table(path, *more):
    roles = ["data.label=label", "data.categorical=[user]", "data.numeric=[price]"]
    return ["data=table", f"data.path={path}", *roles, "data.transform=none", *more]


@pytest.mark.parametrize(
    "layout",
    [
        "last rows",
        slow("by time"),
        slow("a file among the training files"),
    ],
)
def test_a_trial_learns_nothing_from_the_validation_rows_and_stops_before_the_held_out(
    layout, tmp_path
):
    if layout == "a file among the training files":
        write(tmp_path / "a.csv", range(100, 125))
        write(tmp_path / "b.csv", range(100))
        overrides = table(tmp_path, f"data.eval_path={tmp_path}/a.csv")
    elif layout == "by time":
        write(tmp_path / "a.csv", np.random.default_rng(0).permutation(125))
        overrides = table(tmp_path, "data.eval_fraction=0.2", "data.time=time")
    else:
        write(tmp_path / "a.csv", range(125))
        overrides = table(tmp_path, "data.eval_fraction=0.2")
    config = load_config(overrides)
    _, spec = cut(config, load_task_spec(config), tmp_path / "run").load(config)
    assert (spec.train_rows, spec.eval_rows) == (80, 20)
    rows = spec.data.take(np.arange(100))
    trained = np.arange(80)
    prices = rows.numeric[:, 0] * trained.std() + trained.mean()
    np.testing.assert_allclose(prices, np.arange(100), atol=1e-3)
    assert rows.ids[:80].all() and not rows.ids[80:].any()


@pytest.mark.parametrize(
    ("overrides", "held"),
    [
        ([], []),
        (["model=dlrm", "optim.tables.lr=0.02", "train.epochs=1"], []),
        slow(["model.dim=5", "train.batch_size=7", "data.buckets=null", "model.linear=false"], []),
        (["optim.tables={name:sgd,weight_decay:0}"], ["optim.tables.eps", "optim.per_table"]),
        slow(["+experiment=large_batch_lamb", "data.min_count=1"], ["optim.tables.lr"]),
        slow(["train.max_steps=5", "data.ids=dynamic"], ["train.epochs"]),
    ],
)
def test_what_the_user_sets_stays(overrides, held, tmp_path_factory):
    path = tmp_path_factory.getbasetemp() / "tuning_rows.csv"
    if not path.exists():
        write(path, range(125))
    overrides = table(path, *overrides)
    config = load_config(overrides)
    given = given_keys(overrides)
    space = space_for(config, load_task_spec(config), given)
    assert space.dimensions and space.starts
    for point in space.starts:
        keys = set(map(key_of, space.overrides(point)))
        assert not keys & given and not any(key.startswith(tuple(held)) for key in keys)
    load_config([*overrides, *space.overrides(space.starts[-1])])


def test_too_few_rows_for_a_validation_split_are_refused(tmp_path):
    config = load_config(["data.rows=10"])
    with pytest.raises(ShardwrightError, match="9 training rows are too few"):
        cut(config, load_task_spec(config), tmp_path)


def test_a_missing_optuna_is_named(tmp_path):
    program = tmp_path / "without_optuna.py"
    program.write_text(
        "import sys\nsys.modules['optuna'] = None\n"
        "from shardwright.launch.cli import main\nsys.exit(main())"
    )
    done = script(program, "tune", cwd=tmp_path, ok=False)
    assert done.stderr == "error: `tune` needs Optuna. In a checkout, run: pip install '.[tune]'\n"
