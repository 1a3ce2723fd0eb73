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
TEST_NEEDS := $(addprefix $(VENV)/.has-,test llm rpc nvrtc) $(if $(CAN_BUILD_PYCUDA),$(VENV)/.has-cuda)

# $(call fetched,3.12) is a folder for micromamba to put that Python in, unless it is on the PATH.
fetched = $(if $(shell python$(1) -V 2>/dev/null),,$(if $(shell command -v micromamba),$(VENV)/python$(1)))
# The package is also tested on the newest Python that it claims.
NEWEST := 3.15
# ONNX Runtime's wheel has no headers. These are of the oldest release that the provider supports.
ORT_HEADERS := $(if $(shell command -v micromamba),$(VENV)/onnxruntime-cpp)
# The Python of the GPU host.
KIT_PYTHON ?= 3.12
KIT_BIN := $(VENV)/kit$(KIT_PYTHON)/bin

OLDEST := $(VENV)/oldest
OLDEST_TESTS := $(addprefix tests/,test_dependencies.py compiler/test_networks.py::test_small_network \
	cli/test_main.py cli/test_bad_models.py cli/commands/test_check.py frontend/model/test_loading.py \
	llm/test_tokenizer.py llm/test_folder.py \
	runtime/test_params.py runtime/tensors/test_tensor.py runtime/test_tensor_cache.py \
	runtime/rpc/test_proxies.py::test_every_way_to_run_an_exported_model \
	passes/gpu/test_schedule.py::test_contractions_compile_with_no_gpu_and_do_not_spill)

.PHONY: support-ir check-support-ir demo test test-slow test-all test-oldest test-gpu gpu-kit cuda-sim lint bench

# make demo [MODEL=x.onnx]
demo: $(VENV)/.has-base
	@$(if $(MODEL),$(BIN)/tilewright bench "$(MODEL)",$(BIN)/python examples/demo.py)

test: $(TEST_NEEDS)
	$(BIN)/pytest -m "not slow" --numprocesses auto --dist worksteal
	$(BIN)/lit --succinct --verbose lit_tests

test-slow: $(TEST_NEEDS) $(addprefix $(VENV)/.has-,applications bench browser examples ray) \
		$(call fetched,$(NEWEST)) $(ORT_HEADERS)
	PATH="$$PATH:$(abspath $(VENV))/python$(NEWEST)/bin" \
		$(BIN)/pytest -m slow --numprocesses auto --dist worksteal

# The tests of the code that calls each dependency, at the lowest version that pyproject.toml allows.
# Old packages use what newer ones have deprecated, which is no fault of ours.
test-oldest: | $(BIN)/python
	$(PYTHON) -m venv --clear $(OLDEST)
	$(OLDEST)/bin/python -m pip install --quiet --constraint constraints.txt uv hypothesis pytest
	$(OLDEST)/bin/uv pip install --quiet --python $(OLDEST) --resolution lowest-direct \
		--editable ".[check,llm,nvrtc,ray,rpc]"
	$(OLDEST)/bin/pytest -m "not slow and not cuda" -W ignore::DeprecationWarning $(OLDEST_TESTS)
	$(OLDEST)/bin/pytest -W ignore::DeprecationWarning tests/tools/tuning/test_cluster.py

test-all: test test-slow

# make test-gpu [ZOO=folder] [ARGS="-m resnet50"], on a machine with a real GPU
test-gpu: $(VENV)/.has-test $(VENV)/.has-rpc $(VENV)/.has-cuda
	$(BIN)/pytest -m cuda --gpu
	$(BIN)/python -m benchmarks gpu $(ZOO) $(ARGS)

# make gpu-kit [KIT_PYTHON=3.12], for a GPU host with no network. See docs/cuda-simulator.md.
gpu-kit: $(call fetched,$(KIT_PYTHON)) | $(BIN)/python
	PATH="$(abspath $(VENV))/python$(KIT_PYTHON)/bin:$$PATH" python$(KIT_PYTHON) -m venv $(dir $(KIT_BIN))
	$(KIT_BIN)/python -m pip install --quiet --constraint constraints.txt numpy setuptools \
		$(addprefix nvidia-cuda-,cccl crt profiler-api runtime)
	$(KIT_BIN)/python -m tests.gpu_kit.build gpu-kit

# make cuda-sim CMD="python my_script.py"
cuda-sim: $(VENV)/.has-cuda
	@$(BIN)/python -m tests.cuda_sim $(if $(value CMD),sh -c '$(subst ','\'',$(value CMD))')

lint: $(VENV)/.has-lint $(VENV)/.has-llm check-support-ir
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright --pythonpath $(BIN)/python
	$(BIN)/lint-imports

# The allocator, the thread pool and the code that launches on a GPU are C, and ship as LLVM IR so
# that users need no C compiler. `make support-ir` writes that IR, and `make lint` checks it.
NATIVE := tilewright/runtime/native
SUPPORT_IR := support.ll gpu_support.ll
FOLDER_support := $(NATIVE)/support
FOLDER_gpu_support := $(NATIVE)/gpu
SOURCES_support := -include $(FOLDER_support)/storage.c $(FOLDER_support)/pool.c
SOURCES_gpu_support := $(FOLDER_gpu_support)/run.c

support-ir: $(addprefix build/,$(SUPPORT_IR))
	cp $^ tilewright/backends/llvm

check-support-ir: $(addprefix build/,$(SUPPORT_IR))
	@for name in $(SUPPORT_IR); do cmp build/$$name tilewright/backends/llvm/$$name || \
		{ echo "$$name is out of date; run make support-ir"; exit 1; }; done

# One file serves both architectures, provided that their code is the same, which `diff` checks.
# Only glibc's opaque types, the lines that start with %, differ. AArch64's are the larger ones.
# Zig brings its own Clang and glibc headers, so every machine gets the same bytes. Its LLVM must
# be no newer than llvmlite's. `sed` drops what names the target, and hints that are not needed.
build/%.ll: $(wildcard $(NATIVE)/*.h $(NATIVE)/*/*.[ch]) Makefile $(VENV)/.has-zig
	mkdir -p build
	set -e; for cpu in aarch64 x86_64; do \
		ZIG_GLOBAL_CACHE_DIR=build/zig $(BIN)/python -m ziglang cc \
			-target $$cpu-linux-gnu.2.25 -std=gnu23 -D_GNU_SOURCE -Os -g0 \
			-Wall -Wextra -Werror -Wno-unused-command-line-argument -fno-strict-aliasing \
			-fno-vectorize -fno-slp-vectorize -fno-unroll-loops -Xclang -disable-lifetime-markers \
			-S -emit-llvm $(SOURCES_$*) -o $@.full; \
		sed -E -e '/^($$|;|!|source_filename|target|attributes)/d' \
			-e 's/ +; preds.*|, !(llvm.loop|range).*| #[0-9]+| (noundef|zeroext|local_unnamed_addr)//g' \
			$@.full > $@.$$cpu; \
	done
	diff --ignore-matching-lines='^%' $@.aarch64 $@.x86_64
	{ echo "; Generated from $(FOLDER_$*) by make support-ir."; cat $@.aarch64; } > $@

# make bench [ZOO=folder] [BENCH=scaling] [ARGS="-m resnet50"]
bench: $(VENV)/.has-bench $(VENV)/.has-rpc
	$(BIN)/python -m benchmarks $(BENCH) $(ZOO) $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/python3.%: | $(BIN)/python
	micromamba create --quiet --yes --prefix $(abspath $@) --channel conda-forge python=3.$*

$(VENV)/onnxruntime-cpp: | $(BIN)/python
	micromamba create --quiet --yes --prefix $(abspath $@) --channel conda-forge --no-deps \
		"onnxruntime-cpp=1.24.2=*_cpu"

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

$(addprefix $(VENV)/.has-,llm nvrtc ray rpc test lint applications browser examples zig): $(VENV)/.has-%: $(VENV)/.has-base
	$(INSTALL) --editable ".[$*]"
	@touch $@
