# Each target installs what it needs into .venv, so Python 3.11+ and make are enough.

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

MODEL ?=
ZOO ?=
BENCH ?= latency
ARGS ?=
CMD ?=

# ONNX Runtime would otherwise look up its telemetry host when it is imported.
export ORT_DISABLE_TELEMETRY := 1

# pycuda is built from source. Without g++ and Python.h, the tests that run CUDA code are skipped.
PYTHON_H = $(shell $(PYTHON) -c "import sysconfig; print(sysconfig.get_path('include'))")/Python.h
CAN_BUILD_PYCUDA := $(and $(shell command -v g++),$(wildcard $(PYTHON_H)))
TEST_NEEDS := $(VENV)/.has-test $(VENV)/.has-rpc $(VENV)/.has-nvrtc $(if $(CAN_BUILD_PYCUDA),$(VENV)/.has-cuda)

# The package is also tested on the newest Python that it claims. micromamba can supply that one.
NEWEST := 3.15
NEEDS_NEWEST := $(if $(shell command -v python$(NEWEST)),,$(if $(shell command -v micromamba),$(VENV)/newest))

.PHONY: demo test test-slow test-all test-gpu cuda-sim lint bench

# make demo [MODEL=x.onnx]
demo: $(VENV)/.has-base
	@$(if $(MODEL),$(BIN)/tilewright bench "$(MODEL)",$(BIN)/python examples/demo.py)

test: $(TEST_NEEDS)
	$(BIN)/pytest -m "not slow" --numprocesses auto
	$(BIN)/lit --succinct --verbose lit_tests

test-slow: $(TEST_NEEDS) $(VENV)/.has-bench $(VENV)/.has-browser $(VENV)/.has-examples $(VENV)/.has-ray $(NEEDS_NEWEST)
	PATH="$$PATH:$(abspath $(VENV))/newest/bin" $(BIN)/pytest -m slow

test-all: test test-slow

# make test-gpu [ZOO=folder] [ARGS="-m resnet50"], on a machine with a real GPU
test-gpu: $(VENV)/.has-test $(VENV)/.has-rpc $(VENV)/.has-cuda
	$(BIN)/pytest -m cuda --gpu
	$(BIN)/python -m benchmarks gpu $(ZOO) $(ARGS)

# make cuda-sim CMD="python my_script.py"
cuda-sim: $(VENV)/.has-cuda
	@$(BIN)/python -m tests.cuda_sim $(if $(value CMD),sh -c '$(subst ','\'',$(value CMD))')

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright --pythonpath $(BIN)/python
	$(BIN)/lint-imports

# make bench [ZOO=folder] [BENCH=scaling] [ARGS="-m resnet50"]
bench: $(VENV)/.has-bench $(VENV)/.has-rpc
	$(BIN)/python -m benchmarks $(BENCH) $(ZOO) $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/newest: | $(BIN)/python
	micromamba create --quiet --yes --prefix $(abspath $@) --channel conda-forge python=$(NEWEST)

$(VENV)/.has-base: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	@touch $@

# Without --no-deps, OpenVINO would bring its telemetry package.
$(VENV)/.has-bench: $(VENV)/.has-base
	$(INSTALL) --editable ".[bench]"
	$(INSTALL) --no-deps openvino
	@touch $@

$(VENV)/.has-cuda: $(VENV)/.has-nvrtc
	$(INSTALL) nvidia-cuda-profiler-api setuptools
	$(BIN)/python -m tests.cuda_sim.pycuda_wheel
	@touch $@

$(addprefix $(VENV)/.has-,nvrtc ray rpc test lint browser examples): $(VENV)/.has-%: $(VENV)/.has-base
	$(INSTALL) --editable ".[$*]"
	@touch $@
