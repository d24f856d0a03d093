"""What the dry run prints, and that the bytes that it says ranks exchange are true."""

import json
from contextlib import contextmanager
from html.parser import HTMLParser
from unittest import mock

import pytest
import torch

import shardwright as sw
from shardwright.conf.compose import load_config
from shardwright.launch import plan as plan_command
from shardwright.planner.specs.hardware import load_hardware, presets
from shardwright.sharding.comm.communicator import Communicator
from shardwright.trainer.build import build_trainer
from tests.support.marks import slow
from tests.support.scenario import KINDS
from tests.trainer.training import CPU, SMALL


@contextmanager
def counting_vectors():
    """Yields a list of the bytes of each message of vectors or gradients that leave this rank."""
    counted, original = [], Communicator.all_to_all_announced
    write_announced = Communicator.write_announced

    def counting(self, message, send, receive):
        if message.is_floating_point():
            counted.append((sum(send) - send[self.rank]) * message.element_size())
        return original(self, message, send, receive)

    def counting_in_place(self, write, send, receive):
        counted.append((sum(send) - send[self.rank]) * 4)
        return write_announced(self, write, send, receive)

    with mock.patch.multiple(
        Communicator, all_to_all_announced=counting, write_announced=counting_in_place
    ):
        yield counted


def counted_and_predicted(rank, size, overrides, steps):
    """The mean bytes of the trainer's steps, and the plan's figure."""
    trainer, plan = build_trainer(load_config(overrides), Communicator(CPU))
    with counting_vectors() as counted:
        for step in range(1, steps + 1):
            trainer.step(step)
    return sum(counted) / steps, plan.ranks[rank].exchange_bytes


@pytest.mark.parametrize(
    ("wire", "sharding"),
    [
        *(("fp32", kind) for kind in (*KINDS, "grid")),
        ("bf16", "grid"),
        *(slow("bf16", kind) for kind in KINDS),
    ],
)
def test_predicted_exchange_bytes_equal_counted_ones(pool, sharding, wire):
    """No draw matters here: every bag reaches all stripes, and the small tables send all rows."""
    overrides = [*SMALL, "optim.tables.name=adagrad", "train.accumulation_steps=2"]
    overrides += ["data.table_rows=[300,3,1]", "data.ids_per_sample=[400,100,1]"]
    overrides += [f"planner.sharding={sharding}", f"train.exchange_precision={wire}"]
    for counted, predicted in pool.run(4, counted_and_predicted, overrides, 1):
        assert counted == predicted
        assert (counted > 0) == (sharding != "replicated")


def test_the_linear_term_and_each_tables_width_are_in_the_exchange_bytes(pool):
    overrides = [*SMALL, "data.table_rows=[300,3,1]", "data.ids_per_sample=[400,100,1]"]
    overrides += ["model.linear=true", "+model.dims.cat_0=20", "planner.sharding=row_wise"]
    for counted, predicted in pool.run(4, counted_and_predicted, overrides, 1):
        assert counted == predicted > 0


@pytest.mark.parametrize(
    "sharding",
    [
        slow("table_wise"),
        "row_wise",
        slow("grid"),
    ],
)
def test_exchange_bytes_of_skewed_ids_are_within_3_percent_over_8_steps(pool, sharding):
    overrides = [*SMALL, "data.rows=20000", "data.eval_fraction=0.01", "train.batch_size=1024"]
    overrides += ["data.table_rows=[100000,5000,2000,40]", "data.ids_per_sample=[1,1,4,2]"]
    overrides += ["optim.tables.name=adagrad", "train.accumulation_steps=2", "train.max_steps=8"]
    overrides += [f"planner.sharding={sharding}"]
    for counted, predicted in pool.run(4, counted_and_predicted, overrides, 8):
        assert counted == pytest.approx(predicted, rel=0.03)


def counted_and_predicted_for_uniform_ids(rank, size, sharding, steps):
    rows, lengths, samples = [10**5, 10**5, 500, 10**4], [1, 3, 1, 12], 256
    names = list("abcd")
    configs = [
        sw.TableConfig(name, count, 4, ids_per_sample=length)
        for name, count, length in zip(names, rows, lengths, strict=True)
    ]
    bags, sgd = sw.EmbeddingBagCollection(configs, device="meta"), sw.TableOptimizer("sgd", lr=1)
    plan = sw.plan(
        bags, optimizer=sgd, world_size=size, batch_size=samples * size, sharding=sharding
    )
    optimizer = sw.get_fused_optimizers(sw.shard(bags, optimizer=sgd, plan=plan))
    torch.manual_seed(rank)
    with counting_vectors() as counted:
        for _ in range(steps):
            ids = [torch.randint(n, (samples * k,)) for n, k in zip(rows, lengths, strict=True)]
            bag_lengths = torch.tensor(lengths).repeat_interleave(samples)
            bags(sw.JaggedBatch(names, torch.cat(ids), bag_lengths)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    return sum(counted) / steps, plan.ranks[rank].exchange_bytes


@pytest.mark.parametrize("sharding", ["table_wise", "row_wise"])
def test_exchange_bytes_of_uniform_ids_are_within_1_percent_over_20_steps(pool, sharding):
    for counted, predicted in pool.run(4, counted_and_predicted_for_uniform_ids, sharding, 20):
        assert counted == pytest.approx(predicted, rel=0.01)


@pytest.mark.parametrize("name", presets())
def test_presets_say_where_their_figures_come_from(name):
    assert ("data-sheet" in load_hardware(name).source) == (name != "cpu")


def test_a_sweep_prints_one_table(capsys):
    plan_command.main(
        ["+experiment=bench_kaggle", "cluster.world_size=1,4,16", "cluster.memory_per_rank=1GiB"]
    )
    rows = {line.split()[1]: line for line in capsys.readouterr().out.splitlines()[2:] if line}
    assert "does not fit" in rows["1x1"] and "100%" in rows["1x4"] and " ms " in rows["1x16"]


def test_a_tables_name_is_never_taken_for_markup(tmp_path, capsys):
    name = '<script src="//x">[bold]é'
    (tmp_path / "t.json").write_text(json.dumps([{"name": name, "rows": 9, "dim": 4}]))
    plan_command.main([f"planner.tables={tmp_path}/t.json"])
    assert name in capsys.readouterr().out
    plan_command.main([f"planner.tables={tmp_path}/t.json", "output=html"])
    parser, texts, attributes = HTMLParser(), [], []
    parser.handle_data = texts.append
    parser.handle_starttag = lambda tag, pairs: attributes.extend([tag, *dict(pairs)])
    parser.feed(capsys.readouterr().out)
    assert name in texts and attributes.count("script") == 1 and not {"src", "href"} & {*attributes}
