PYTHON ?= python3
DATA_DIR ?= /usr/share/datasets/fashion-mnist
VENV := .venv
BIN := $(VENV)/bin
PYTEST := -m pytest --numprocesses 2 --dist loadgroup
# The tests start hundreds of processes, and each would compile the sources again.
unexport PYTHONDONTWRITEBYTECODE

# What runs on the oldest TensorFlow and Keras: each private name, and a sample on two workers.
OLDEST_TESTS := tests/test_internals.py tests/test_versions.py tests/releases \
	tests/test_dataflow.py \
	tests/test_fully_sharded.py::WholeVariablesTest::test_a_sharded_variable_acts_as_a_whole_one \
	tests/test_fully_sharded.py::AnyShapeTest::test_mixed_precision_gathers_halves \
	tests/guarantees/test_losses.py::LossesTest::test_g1_two_outputs_under_one_mask0 \
	tests/guarantees/test_losses.py::LossesTest::test_g1_keras_dice0 \
	tests/guarantees/test_logs_and_state.py::LogsAndStateTest::test_g6_all_state_moves_together0 \
	tests/guarantees/test_same_answer.py::SameAnswerTest::test_a10_fine_tuning \
	tests/test_partition.py::PartitionTest::test_each_kind_of_op0 \
	tests/test_pipeline.py::GuaranteesTest::test_f1_refuses_what_cannot_be_cut

.PHONY: demo test test-fsdp test-gpu test-oldest test-hub test-launchers test-all lint docs benchmark

demo: $(VENV)/.installed
	$(BIN)/python -m tfdist.train --replicas 2

test: $(VENV)/.installed
	$(BIN)/python $(PYTEST)

test-gpu: $(VENV)/stand-in/.built
	$(BIN)/python $(PYTEST) tests/gpu $(MATRIX)

test-fsdp: $(VENV)/.installed
	$(BIN)/python -m pytest --fsdp tests/guarantees tests/test_verify.py tests/test_unusual_models.py

test-oldest: $(VENV)-oldest/.installed
	$(VENV)-oldest/bin/python $(PYTEST) $(OLDEST_TESTS)

test-hub: $(VENV)-hub/.installed
	$(VENV)-hub/bin/python -m tests.hub.presets $(MATRIX)
	$(VENV)-hub/bin/python -m pytest -rs tests/hub $(MATRIX)

# It needs root and the Debian packages in docs/launching.md, and skips what is missing.
test-launchers: $(VENV)/.installed $(VENV)-torch/bin/torchrun
	PATH="$$PATH:$(abspath $(VENV)-torch/bin)" $(BIN)/python -m pytest -rs --whole-matrix tests/launchers

# The short parts come first, so that their failures show early.
test-all: $(VENV)/.installed
	$(MAKE) test-fsdp test-hub test-launchers test-gpu MATRIX=--whole-matrix
	$(BIN)/python $(PYTEST) --whole-matrix --ignore tests/launchers

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.installed
	$(BIN)/python -c "from tfdist.flags import helptext; print(helptext.as_markdown())" > docs/flags.md
	$(BIN)/mkdocs build --strict

benchmark: $(VENV)/.installed $(VENV)-hub/.installed
	$(BIN)/python -m benchmarks.real_size
	$(BIN)/python -m benchmarks.peers --data-dir "$(DATA_DIR)"
	$(BIN)/python -m benchmarks.allreduce
	$(BIN)/python -m benchmarks.shard
	$(BIN)/python -m benchmarks.fsdp
	$(BIN)/python -m benchmarks.tensor
	$(VENV)-hub/bin/python -m benchmarks.plan
	$(BIN)/python -m benchmarks.recompute
	$(BIN)/python -m benchmarks.growth
	$(BIN)/python -m benchmarks.library --data-dir "$(DATA_DIR)"
	$(BIN)/python -m benchmarks.input
	$(BIN)/python -m benchmarks.pipeline
	$(BIN)/python -m benchmarks.checkpoints
	$(BIN)/python -m tfdist.launch --nproc 4 -m benchmarks.straggler --data-dir "$(DATA_DIR)"
	$(BIN)/python -m benchmarks.slow_link --data-dir "$(DATA_DIR)"
	$(BIN)/python -m benchmarks.scaling
	$(BIN)/python -m benchmarks.priority
	$(BIN)/python -m benchmarks.elastic

$(VENV)/.installed: setup.py constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev,mlperf,wandb]"
	touch $@

$(VENV)/stand-in/.built: $(VENV)/.installed $(wildcard tests/gpu/stand_in/*.*)
	$(BIN)/python -m tests.gpu.stand_in.build
	touch $@

$(VENV)-torch/bin/torchrun:
	$(PYTHON) -m venv $(VENV)-torch
	$(VENV)-torch/bin/python -m pip install --quiet torch==2.13.0 numpy

$(VENV)-oldest/.installed: EXTRAS := test
$(VENV)-hub/.installed: EXTRAS := test,hub

# Where both files of constraints name a package, the first one counts.
$(VENV)-%/.installed: constraints-%.txt constraints.txt setup.py
	$(PYTHON) -m venv $(@D)
	awk -F== '!seen[$$1]++' $< constraints.txt > $(@D)/constraints.txt
	$(@D)/bin/python -m pip install --quiet --constraint $(@D)/constraints.txt --editable ".[$(EXTRAS)]"
	touch $@
