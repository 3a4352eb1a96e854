PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet --config-settings editable_mode=strict --editable
# One thread for each worker's PyTorch and NumPy, which would otherwise spin on each other's core.
PARALLEL_PYTEST := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal

export ORT_DISABLE_TELEMETRY := 1

.PHONY: setup demo test test-slow test-exhaustive test-kernels test-engines test-node test-gpu gpu-report lint bench

setup: $(VENV)/.installed

# A strict editable install, which mypy needs, links each file: so it is repeated when a source directory changes.
$(VENV)/.installed: pyproject.toml $(shell find graphs export runtime -type d ! -name __pycache__ ! -path '*/build*' ! -path '*.egg-info')
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(INSTALL) '.[dev]'
	touch $@

demo: setup
	$(BIN)/csaport export demo/model out-demo --whole-model --overwrite
	$(BIN)/csaport generate out-demo "And the king said" --temperature 0.7 --seed 0

test: setup
	$(PARALLEL_PYTEST) -m "not slow and not kernels and not engines and not node"

test-slow: setup
	$(PARALLEL_PYTEST) -m "(slow or kernels) and not exhaustive"

test-exhaustive: setup
	$(PARALLEL_PYTEST) -m exhaustive

test-kernels: setup
	$(PARALLEL_PYTEST) -m kernels

test-engines: setup
	$(INSTALL) '.[tensorrt-rtx]'
	$(PARALLEL_PYTEST) -m engines --must-run

# Its install script would only download the CUDA provider.
test-node: setup
	npm install --prefix tests/node --silent --ignore-scripts --no-package-lock
	$(BIN)/pytest -m node --must-run tests/export/test_model_onnx.py

test-gpu: setup
	if command -v nvidia-smi >/dev/null; then $(INSTALL) '.[cuda]'; fi
	$(BIN)/pytest -m gpu --must-run

# TENSORRT=tensorrt-rtx tries that instead, and TENSORRT=tensorrt,tensorrt-rtx both.
TENSORRT ?= tensorrt
gpu-report: setup
	if command -v nvidia-smi >/dev/null; then $(INSTALL) '.[cuda]'; $(INSTALL) '.[$(TENSORRT)]' || true; fi
	if command -v nvcc >/dev/null; then CMAKE_ARGS=-DGGML_CUDA=on $(INSTALL) '.[llama]' || true; fi
	$(BIN)/python -m benchmarks providers gpu_model

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p csaport.graphs -p csaport.export -p csaport.runtime

bench: setup
	$(INSTALL) '.[bench]'
	$(INSTALL) '.[llama]' || echo "llama-cpp-python did not build: llama.cpp is left out"
	$(BIN)/python -m benchmarks $(SUITES)
