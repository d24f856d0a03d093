"""Plans as the dry run makes them, and tables to plan."""

from hypothesis import strategies as st

import shardwright as sw
from shardwright.conf.compose import load_config
from shardwright.planner.specs.job import KINDS, TableSpec, Update
from shardwright.trainer.catalogue import load_task_spec
from shardwright.trainer.planning import describe_cluster, plan_for, world_size_of

TABLE_SPECS = st.builds(
    TableSpec,
    name=st.uuids().map(str),
    rows=st.sampled_from([1, 2, 5, 1000, 10**5, 10**7]),
    dim=st.sampled_from([1, 3, 16, 130]),
    pooling=st.sampled_from([0, 1, 30]),
    pooled=st.booleans(),
    update=st.sampled_from([None, Update(), Update("adam")]),
    kinds=st.sampled_from([KINDS, KINDS, *((kind,) for kind in KINDS)]),
)


def meta_tables(**shapes):
    configs = [sw.TableConfig(name, *shape) for name, shape in shapes.items()]
    return sw.EmbeddingBagCollection(configs, device="meta")


def planned(*overrides):
    config = load_config(overrides)
    spec = load_task_spec(config)
    return plan_for(config, spec, describe_cluster(config, world_size_of(config, lambda: spec)))


def remedies_in(error):
    """The overrides of each remedy that a refused plan offers."""
    return [line.split() for line in str(error).partition("fits:\n")[2].splitlines()]
