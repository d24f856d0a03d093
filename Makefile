PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
EXTRAS := $(VENV)/extras
PROGRAMS := $(abspath $(VENV))/programs
OLDEST := $(abspath $(VENV))/oldest
DOCS_ENV := $(abspath $(VENV))/docs

.PHONY: setup demo docs test test-full test-oldest lint bench

setup: $(READY)

# TorchRec asks for the CUDA build of FBGEMM, which would overwrite the CPU build: hence --no-deps.
$(READY): pyproject.toml $(wildcard sharding/csrc/* sharding/*/csrc/* trainer/*/*/csrc/*)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[dev]'
	$(BIN)/pip install --quiet --no-deps torchrec==1.8.0
	touch $@

demo: $(READY)
	$(BIN)/shardwright train cluster.world_size=2 train.eval_every=200

# Left to itself, xdist runs files of few tests last. Ours are slow, and would leave a worker idle.
PYTEST := $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder
test: $(READY)
	$(PYTEST) -m 'not slow'

# The extras are heavy, and change what torch imports, so they stay out of the environment.
# That has most of what the others import, and pip would add a second torch for them.
test-full: $(READY) $(EXTRAS) $(PROGRAMS) docs
	$(PYTEST) -m slow
	PATH="$$PATH:$(PROGRAMS)/bin:$(DOCS_ENV)/bin" PYTHONPATH=$(abspath $(EXTRAS)) \
		$(BIN)/pytest -n 2 tests/full
	$(MAKE) test-oldest

$(EXTRAS): pyproject.toml | $(READY)
	rm -rf $@
	$(BIN)/pip install --quiet --target $@ 'triton==3.6.*'
	$(BIN)/pip install --quiet --target $@ --no-deps 'accelerate==1.16.*' 'lightning==2.6.*' \
		'optuna==5.1.*' alembic colorlog mako sqlalchemy 'kubeflow-trainer-api==2.3.*' \
		'onnx==1.24.*' 'onnxruntime==1.32.*' 'onnxscript==0.7.*' 'onnx-ir==1.2.*' ml_dtypes \
		flatbuffers pandas python-dateutil six playwright greenlet pyee

# A real S3 server. Without micromamba, its tests run only if `minio` is on the PATH.
$(PROGRAMS): | $(READY)
	if command -v micromamba; then micromamba create --quiet --yes -p $@ -c conda-forge minio-server; fi

# The core tests on the oldest torch, installed as on a host that has its own: with no FBGEMM.
# They run in a copy of the tree, which lacks the C extensions and has no compiler to build them.
CORE_TESTS := tests/oldest $(addprefix tests/sharding/test_,equivalence.py libraries.py doctor.py) \
	$(addprefix tests/trainer/test_,trainer.py resume.py)
NEED_FBGEMM := fbgemm_call or real_kernels
SLOWEST := any_tables or saved_on_four_ranks or warm_starts
test-oldest: $(OLDEST)/.ready
	rm -rf $(OLDEST)/tree && mkdir $(OLDEST)/tree
	tar --create --exclude '*.so' --exclude __pycache__ pyproject.toml README.md LICENSE \
		benchmarks conf launch planner sharding shardwright tests trainer | tar -x -C $(OLDEST)/tree
	CC=no-compiler $(OLDEST)/bin/pip install --quiet --no-deps --editable $(OLDEST)/tree
	cd $(OLDEST)/tree && $(OLDEST)/bin/pytest -n 2 --dist loadfile $(CORE_TESTS) \
		-k 'not ($(NEED_FBGEMM) or $(SLOWEST))'

# PyPI's torch is the CUDA build, of 4.5 GB. It brings Triton.
$(OLDEST)/.ready: requirements-without-torch.txt
	$(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/pip install --quiet torch==2.11.0 --requirement $< \
		hypothesis pytest pytest-xdist scikit-learn 'transformers>=5,<6'
	touch $@

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Builds the manual into build/site, and fails on a broken link.
docs: $(DOCS_ENV)/.ready
	$(DOCS_ENV)/bin/mkdocs build

# The site is made from the source's text, so this environment has the `docs` extra and no torch.
$(DOCS_ENV)/.ready: pyproject.toml
	$(PYTHON) -m venv $(DOCS_ENV)
	$(PYTHON) -c 'import sys, tomllib; project = tomllib.load(sys.stdin.buffer)["project"]; \
		print(*project["optional-dependencies"]["docs"], sep="\n")' < $< > $(DOCS_ENV)/requirements.txt
	$(DOCS_ENV)/bin/pip install --quiet --no-compile --requirement $(DOCS_ENV)/requirements.txt
	touch $@

# `make bench ARGS=--help` lists its parts. It also times the release that BASELINE names.
BASELINE ?= 7a52c8a
bench: $(READY) $(VENV)/baseline/$(BASELINE)
	$(BIN)/python -m benchmarks.speed --baseline $(VENV)/baseline/$(BASELINE) $(ARGS)

$(VENV)/baseline/%: | $(READY)
	rm -rf $@.source && mkdir -p $@.source
	git archive $* | tar -x -C $@.source
	$(BIN)/pip install --quiet --no-deps --target $@ $@.source
	rm -rf $@.source
