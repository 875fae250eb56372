PYTHON ?= python3
VENV := .venv
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest -n 2 --dist worksteal

.PHONY: install install-all install-s3 demo test test-slow test-cluster test-gpu gpu-report soak soak-local zoo bench bench-cluster lint format

install: $(VENV)/installed

$(VENV)/installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

# With the extras, which the slow tests, the examples and the type check need.
install-all: $(VENV)/installed-all

$(VENV)/installed-all: $(VENV)/installed
	$(BIN)/python -m pip install --constraint constraints.txt --editable '.[all]'
	touch $@

# The S3 server of the tests and benchmarks: MinIO, from conda-forge, unless it is on the PATH.
install-s3: install
	command -v minio || test -x $(VENV)/s3/bin/minio || \
		micromamba create --yes --quiet --prefix $(CURDIR)/$(VENV)/s3 --channel conda-forge minio-server

demo: install
	$(BIN)/snakemake --cores 2
	@$(BIN)/python -m examples.demo.bigram

test: install
	$(PYTEST)

test-slow: install-all install-s3
	$(PYTEST) -m slow

test-cluster: install-all install-s3
	tests/cluster/slurm-sandbox $(BIN)/pytest -m cluster

TEST_PATH := PYTHONPATH=$(CURDIR)/tests:$(CURDIR)/tests/project

# On this machine's GPUs, or else on emulated ones.
test-gpu: install
	$(TEST_PATH) $(BIN)/python -m emulator $(PYTEST) -m gpu

# This installs nothing. It uses the checkout's environment if there is one, and else that of PYTHON.
gpu-report: export PYTHONPATH := $(CURDIR)/src:$(CURDIR)/tests:$(PYTHONPATH)
gpu-report:
	env $(PYTHON) -m emulator $(PYTHON) -m benchmarks.gpu_report

SEED ?= 0

soak: install
	$(TEST_PATH) tests/cluster/slurm-sandbox $(BIN)/python -m soak cluster $(or $(COUNT),27) $(SEED)

soak-local: install
	$(TEST_PATH) $(BIN)/python -m soak local $(or $(COUNT),1000) $(SEED)

zoo: install-all
	$(TEST_PATH) $(BIN)/python -m zoo $(ZOO)

bench: install-all install-s3 demo
	$(BIN)/python -m benchmarks $(ONLY)

bench-cluster: install
	$(BIN)/python -m benchmarks.elastic $(SEED)

lint: install-all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/snakefmt --check Snakefile rules src/stagewise/cli/template/Snakefile
	$(BIN)/lint-imports

format: install
	$(BIN)/python docs/make_schema.py
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format .
	$(BIN)/snakefmt Snakefile rules src/stagewise/cli/template/Snakefile
