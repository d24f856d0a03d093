PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
EXTRAS := $(VENV)/extras

.PHONY: setup demo test test-full lint bench

setup: $(READY)

# TorchRec asks for the CUDA build of FBGEMM, which would overwrite the CPU build: hence --no-deps.
$(READY): pyproject.toml $(wildcard sharding/*/csrc/*.c trainer/*/*/csrc/*.c)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[dev]'
	$(BIN)/pip install --quiet --no-deps torchrec==1.8.0
	touch $@

demo: $(READY)
	$(BIN)/shardwright train cluster.world_size=2 train.eval_every=200

test: $(READY)
	$(BIN)/pytest -n 2 --dist loadfile

# The extras are heavy, and change what torch imports, so they stay out of the environment.
test-full: $(READY) $(EXTRAS)
	PYTHONPATH=$(abspath $(EXTRAS)) $(BIN)/pytest -n 2 tests/full

$(EXTRAS): pyproject.toml | $(READY)
	rm -rf $@
	$(BIN)/pip install --quiet --target $@ 'triton==3.6.*'

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	$(BIN)/python -m benchmarks.training $(ARGS)
