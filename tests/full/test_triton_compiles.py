"""Every Triton program compiles for real cards, which shows what the interpreter cannot."""

import json
import os
import sys

import pytest

from tests.full.launches import record
from tests.support.commands import ROOT, call

PROGRAMS = {
    *("pool", "list_terms", "sum_pieces", "measure_rows", "store_rows", "reduce_spans"),
    *("update_rows", "find_spans", "fill_slots", "mark_openers", "count_requests", "pack"),
    *("count_cells", "list_bags", "list_ids", "assemble", "scatter_gradient", "weights_gradient"),
}


@pytest.fixture(scope="module")
def launches(pool, tmp_path_factory):
    path = tmp_path_factory.mktemp("launches") / "launches.json"
    path.write_text(json.dumps(pool.run(2, record)[0]))
    return path


@pytest.mark.parametrize("card", ["sm_80", "sm_90", "gfx942"])
def test_every_program_compiles_with_vector_loads_and_no_spills(card, launches, tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = sys.executable, "-m", "tests.full.compile_programs", card, launches
    programs = json.loads(call(*command, cwd=ROOT, env=environment, timeout=900).stdout)
    assert {program["name"] for program in programs} == PROGRAMS
    for program in programs:
        assert program["spilled"] == 0, program
        assert program["vector_loads"] or not program["on_vectors"], program
        assert not program["atomics"], program
