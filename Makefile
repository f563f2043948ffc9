PYTHON ?= python3
DATA_DIR ?= /usr/share/datasets/fashion-mnist
VENV := .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest --numprocesses 2 --dist loadgroup

.PHONY: demo test test-all lint docs benchmark

demo: $(VENV)/.installed
	$(BIN)/python -m tfdist.train --replicas 2

test: $(VENV)/.installed
	$(PYTEST)

test-all: $(VENV)/.installed
	$(PYTEST) --whole-matrix

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.installed
	$(BIN)/python -c "from tfdist.flags import helptext; print(helptext.as_markdown())" > docs/flags.md

benchmark: $(VENV)/.installed
	$(BIN)/python -m benchmarks.peers --data-dir "$(DATA_DIR)"
	$(BIN)/python -m benchmarks.allreduce
	$(BIN)/python -m benchmarks.shard
	$(BIN)/python -m benchmarks.growth
	$(BIN)/python -m benchmarks.library --data-dir "$(DATA_DIR)"
	$(BIN)/python -m benchmarks.input
	$(BIN)/python -m benchmarks.pipeline
	$(BIN)/python -m benchmarks.checkpoints
	$(BIN)/python -m tfdist.launch --nproc 4 -m benchmarks.straggler --data-dir "$(DATA_DIR)"
	$(BIN)/python -m benchmarks.slow_link --data-dir "$(DATA_DIR)"
	$(BIN)/python -m benchmarks.scaling

$(VENV)/.installed: setup.py constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev,mlperf,wandb]"
	touch $@
