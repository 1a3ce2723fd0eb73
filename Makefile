# Each target installs what it needs into .venv, so Python 3.11+ and make are enough.

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

MODEL ?=
ZOO ?=
BENCH ?= latency
ARGS ?=

.PHONY: demo test test-slow test-all lint bench

# make demo [MODEL=x.onnx]
demo: $(VENV)/.has-base
	@$(if $(MODEL),$(BIN)/tilewright bench "$(MODEL)",$(BIN)/python examples/demo.py)

test: $(VENV)/.has-test
	$(BIN)/pytest -m "not slow" --numprocesses auto
	$(BIN)/lit --succinct --verbose lit_tests

test-slow: $(VENV)/.has-test $(VENV)/.has-bench $(VENV)/.has-examples
	$(BIN)/pytest -m slow

test-all: test test-slow

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright --pythonpath $(BIN)/python
	$(BIN)/lint-imports

# make bench [ZOO=folder] [BENCH=scaling] [ARGS="-m resnet50"]
bench: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks $(BENCH) $(ZOO) $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-base: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	@touch $@

# Without --no-deps, OpenVINO would bring its telemetry package.
$(VENV)/.has-bench: $(VENV)/.has-base
	$(INSTALL) --editable ".[bench]"
	$(INSTALL) --no-deps openvino
	@touch $@

$(VENV)/.has-test $(VENV)/.has-lint $(VENV)/.has-examples: $(VENV)/.has-%: $(VENV)/.has-base
	$(INSTALL) --editable ".[$*]"
	@touch $@
