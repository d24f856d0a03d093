"""What a rank reads of the prepared files, and what it holds."""

import json
import tracemalloc
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwright.conf.compose import load_config
from shardwright.errors import ShardwrightError
from shardwright.sharding.comm.communicator import Communicator
from shardwright.trainer.build import build_trainer
from shardwright.trainer.checkpoint import manager
from shardwright.trainer.data.click import prepared
from shardwright.trainer.data.click.recipe import Roles
from shardwright.trainer.data.click.rows import ClickShape, IdFeature, Label
from shardwright.trainer.data.sampler import STREAM_ORDER, WINDOW_ORDER, Sampler
from shardwright.trainer.data.text.masked import MaskedText
from shardwright.trainer.tasks.click import spec as click
from tests.support.marks import slow
from tests.support.preparing import prepare
from tests.trainer.training import CPU

TABLE = ["data=table", "data.path=unused", "data.label=label", "model.dim=4"]


def write_clicks(folder, train_rows, eval_rows=0):
    """Prepared rows whose id is their number. Row r has a bag of r % 3 ids, which are all r."""
    numbers = np.arange(train_rows + eval_rows)
    features = IdFeature("row", len(numbers), 1.0), IdFeature("bag", len(numbers), 1.0)
    shape = ClickShape(
        features, 1, train_rows, eval_rows, (Label("label", "binary", 0.5),), resident_bytes=0
    )
    roles = Roles(("price",), ("row",), ("bag",))
    encoding = prepared.Encoding(prepared.FORMAT_VERSION, shape, (0.0,), (1.0,), (), roles)
    records = np.zeros(len(numbers), encoding.record)
    records["ids"][:, 0] = numbers
    records["lengths"][:, 0] = lengths = numbers % 3
    records["bag_start"] = np.cumsum(lengths) - lengths
    records.tofile(folder / "rows.bin")
    np.repeat(numbers, lengths).astype("<i4").tofile(folder / "bags.bin")
    (folder / "meta.json").write_text(encoding.to_json())
    (folder / "digest").write_text("digest")
    (folder / "summary.txt").touch()
    return folder


def spec_of(config, folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(click, "open_files", lambda *_: prepared.PreparedClicks(folder))
        return click.click_spec(config)


def assert_rows(data, rows):
    np.testing.assert_array_equal(data.take(rows).ids, np.append(rows, np.repeat(rows, rows % 3)))


@contextmanager
def share_read(folder):
    """The bytes that the kernel hands this process, over those of the folder's arrays."""
    result = SimpleNamespace()
    before = psutil.Process().io_counters().read_chars
    yield result
    read = psutil.Process().io_counters().read_chars - before
    result.share = read / sum(file.stat().st_size for file in folder.glob("*.bin"))


@pytest.fixture(scope="module")
def two_million(tmp_path_factory):
    return write_clicks(tmp_path_factory.mktemp("clicks"), 2_000_000, 200_000)


def read_an_epoch(rank, size, folder, overrides):
    """The rows that the trainer gives this rank, and the share of the files that it reads."""
    config = load_config([*TABLE, "train.batch_size=2000", *overrides])
    with share_read(folder) as planning:
        spec = spec_of(config, folder)
    trainer, _ = build_trainer(config, Communicator(CPU), spec)
    with share_read(folder) as training:
        steps = range(1, trainer.sampler.steps_per_epoch + 1)
        rows = [
            batch.ids.values()[: len(batch.labels)].numpy()
            for step in steps
            for batch in trainer.batches(step)[0]
        ]
    with trainer.scoring() as batches, share_read(folder) as evaluation:
        rows += [batch.ids.values()[: len(batch.labels)].numpy() for batch in batches]
    return np.concatenate(rows), planning.share, training.share * 1.1, evaluation.share * 11


@pytest.mark.parametrize(
    "overrides",
    [["train.accumulation_steps=2"], slow(["train.shuffle=false"])],
)
def test_each_of_four_ranks_reads_about_a_quarter(pool, two_million, overrides):
    results = pool.run(4, read_an_epoch, two_million, overrides)
    for _, planning, training, evaluation in results:
        assert 0.249 < training < planning + training <= 0.3
        assert evaluation == pytest.approx(0.25, abs=0.005)
    all_rows = np.concatenate([rows for rows, *_ in results])
    np.testing.assert_array_equal(np.bincount(all_rows), np.ones(2_200_000))


@pytest.mark.parametrize(("order", "batch_size"), [(STREAM_ORDER, 60_000), (WINDOW_ORDER, 5000)])
def test_a_lone_rank_seldom_reads_a_block_twice(two_million, order, batch_size):
    data = prepared.PreparedClicks(two_million)
    sampler = Sampler(2_000_000, batch_size, 0, shuffle=True, by_blocks=True, order=order)
    with share_read(two_million) as read:
        for step in range(sampler.steps_per_epoch):
            assert_rows(data, sampler.batch(step)[1])
    assert read.share * 1.1 < 1.1  # of the training rows


@settings(max_examples=60)
@given(st.integers(1, 90), st.integers(1, 8), st.integers(1, 8), st.data())
def test_any_rows_are_read_right_after_any_others(tmp_path_factory, rows, block_rows, held, data):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(prepared, "BLOCK_ROWS", block_rows)
        patch.setattr(prepared, "HELD_BLOCKS", held)
        clicks = prepared.PreparedClicks(write_clicks(tmp_path_factory.mktemp("rows"), rows))
    numbers = st.lists(st.integers(0, rows - 1), max_size=9)
    for wanted in data.draw(st.lists(numbers | numbers.map(sorted), min_size=8, max_size=20)):
        assert_rows(clicks, np.array(wanted, np.int64))


@pytest.mark.parametrize("name", ["rows.bin", "bags.bin"])
@pytest.mark.parametrize("rows", [[7, 98], [98, 7]])
def test_a_file_that_is_cut_short_is_refused(tmp_path, name, rows):
    file = write_clicks(tmp_path, 99) / name
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(ShardwrightError, match="cut short"):
        prepared.PreparedClicks(tmp_path).take(np.array(rows))


@pytest.mark.parametrize("shuffle", [True, False])
def test_a_rank_holds_what_the_dry_run_counts(tmp_path, shuffle):
    lines = (f"{row % 2},{row % 7},u{row % 50}\n" for row in range(400_000))
    keys = {"label": "label", "numeric": ["price"], "categorical": ["user"], "eval_fraction": 0}
    folder = prepare(tmp_path, "label,price,user\n" + "".join(lines), **keys).folder
    (folder / "digest").write_text("digest")
    (folder / "summary.txt").touch()
    config = load_config([*TABLE, f"train.shuffle={shuffle}"])
    sampler = Sampler(400_000, 2000, 0, shuffle, by_blocks=True)
    batches = [sampler.batch(step, 0, 2)[1] for step in range(2 * sampler.steps_per_epoch)]
    spec = spec_of(config, folder)
    tracemalloc.start()
    for rows in batches:
        spec.data.take(rows)
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held == pytest.approx(spec.data_bytes, abs=100_000)
    assert peak < spec.data_bytes + 300_000


def test_a_rank_reads_the_tokens_of_its_own_samples(tmp_path):
    np.arange(400_000, dtype="<i4").tofile(tmp_path / "tokens.bin")
    np.arange(0, 400_001, 500).tofile(tmp_path / "paragraphs.bin")
    np.arange(0, 400_001, 5000).tofile(tmp_path / "documents.bin")
    special = {"pad": -1, "cls": -2, "sep": -3, "mask": -4}
    meta = {"vocabulary_size": 400_000, "special": special, "train_tokens": 400_000}
    (tmp_path / "meta.json").write_text(json.dumps(meta))
    config = load_config(["model=bert", "data=text", "data.path=unused"]).data
    text = MaskedText(tmp_path, config, seed=0)
    sampler = Sampler(text.train_rows, 64, 0, shuffle=True)
    with share_read(tmp_path) as read:
        for step in range(sampler.steps_per_epoch):
            text.take(sampler.batch(step, 1, 4)[1], epoch=0)
    assert read.share == pytest.approx(0.25, abs=0.01)
    assert text.resident_bytes < 10_000


def test_a_run_keeps_the_order_that_it_began_with(tmp_path, monkeypatch):
    config = load_config([*TABLE, "train.batch_size=8"])
    spec = spec_of(config, write_clicks(tmp_path, 140_000))

    def attempt(run):
        trainer, _ = build_trainer(config, Communicator(CPU), spec)
        return trainer, manager.Checkpoints(config, tmp_path / run, trainer, spec, spec.assets)

    def assert_resumes_under(order, run, step):
        trainer, checkpoints = attempt(run)
        assert checkpoints.resume().step == step
        (batch,), _ = trainer.batches(step + 1)
        expected = Sampler(140_000, 8, config.seed, True, True, order).batch(step)[1]
        assert batch.ids.values()[:8].tolist() == expected.tolist()
        checkpoints.save(manager.TrainState(step=step + 1))

    attempt("new")[1].save(manager.TrainState(step=1))
    assert_resumes_under(STREAM_ORDER, "new", step=1)

    def without_the_order(metadata):
        return json.dumps({key: value for key, value in metadata.items() if key != "row_order"})

    with monkeypatch.context() as patch:
        patch.setattr(manager, "json", SimpleNamespace(dumps=without_the_order))
        attempt("released")[1].save(manager.TrainState(step=1))
    assert_resumes_under(WINDOW_ORDER, "released", step=1)
    assert_resumes_under(WINDOW_ORDER, "released", step=2)

    trainer, checkpoints = attempt("later")
    trainer.sampler = replace(trainer.sampler, order=STREAM_ORDER + 1)
    checkpoints.save(manager.TrainState(step=1))
    with pytest.raises(ShardwrightError, match="written by a later release"):
        attempt("later")[1].resume()
