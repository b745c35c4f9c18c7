PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
HARNESS := $(BIN)/python -m harness
PYTEST := $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal
NATIVE := $(shell find harness benchmarks tests -name '*.c' -o -name '*.cc' -o -name '*.h' -o -name '*.cuh')
RANDOM_GRAPHS := $(BIN)/python -m benchmarks.random_graphs --jobs $(shell nproc)
DEMO := build/demo
EMULATE := $(shell nvidia-smi -L >/dev/null 2>&1 || echo --emulate)

.PHONY: demo test test-all test-tensorrt test-clients test-sanitizers test-image test-random test-nodes matrix lint format

$(VENV)/installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable '.[rtx,dev]'
	touch $@

$(DEMO)/yolo11n-seg.onnx: $(wildcard models/*.py) | $(VENV)/installed
	$(BIN)/python -m models yolo11n-seg $@

demo: $(VENV)/installed $(DEMO)/yolo11n-seg.onnx
	$(HARNESS) compile $(DEMO)/yolo11n-seg.onnx --target trt -o $(DEMO)/trt
	$(HARNESS) verify $(DEMO)/trt $(EMULATE)
	$(HARNESS) compile $(DEMO)/yolo11n-seg.onnx --target cpu -o $(DEMO)/cpu
	$(HARNESS) bench $(DEMO)/trt $(DEMO)/cpu

test: $(VENV)/installed
	$(PYTEST) -m 'not (slow or bindings or clients or image or sanitizers)'

test-all: $(VENV)/installed
	$(PYTEST) -m 'not (bindings or clients or image or sanitizers)'

test-tensorrt: $(VENV)/installed
	$(PYTEST) -m bindings

test-clients: $(VENV)/installed
	$(BIN)/python -m pytest -m clients

test-sanitizers: $(VENV)/installed
	$(PYTEST) -m sanitizers

test-image: $(VENV)/installed
	$(PYTEST) -m image

test-random: $(VENV)/installed
	$(RANDOM_GRAPHS) --target cpu --seeds 0..1999
	$(RANDOM_GRAPHS) --target cuda --seeds 0..499
	$(RANDOM_GRAPHS) --target trt --seeds 0..199
	$(RANDOM_GRAPHS) --target cpu --seeds 0..499 --ranged
	$(RANDOM_GRAPHS) --target cuda --seeds 0..124 --ranged
	$(RANDOM_GRAPHS) --target trt --seeds 0..49 --ranged
	$(RANDOM_GRAPHS) --target cpu --seeds 0..499 --quantised
	$(RANDOM_GRAPHS) --target cuda --seeds 0..124 --quantised
	$(RANDOM_GRAPHS) --target trt --seeds 0..49 --quantised

test-nodes: $(VENV)/installed
	$(BIN)/python -m benchmarks.node_tests

matrix: $(VENV)/installed
	$(HARNESS) matrix models/matrix.toml -o build/matrix --jobs 2

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)
	$(BIN)/hadolint docker/*.Dockerfile
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/installed
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE)
