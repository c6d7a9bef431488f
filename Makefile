PYTHON ?= python3
VENV ?= .venv
SCRIPTS := $(if $(filter Windows_NT,$(OS)),Scripts,bin)
BIN := $(VENV)/$(SCRIPTS)

.PHONY: demo test lint test-oldest bench bench-int8

demo: $(VENV)/installed
	$(BIN)/bnfold fuse sample_models --equalize --report demo-report.html
	$(BIN)/bnfold verify sample_models
	@echo "Open demo-report.html to see the report."

test: $(VENV)/installed
	$(BIN)/python -m pytest -q -n auto

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-oldest:
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/$(SCRIPTS)/python -m pip install -q uv
	.venv-oldest/$(SCRIPTS)/python -m uv pip install -q --resolution lowest-direct -e ".[dev]"
	.venv-oldest/$(SCRIPTS)/python -m pytest -q -n auto

# bnfold is installed beside its peers, so that every tool imports the same onnx.
bench: .venv-bench/installed
	.venv-bench/$(SCRIPTS)/python -m pip install -q --no-deps --force-reinstall .
	.venv-bench/$(SCRIPTS)/python benchmarks/fusers.py $(BENCH)
	.venv-bench/$(SCRIPTS)/python benchmarks/kernels.py

bench-int8:
	$(PYTHON) -m venv .venv-int8
	.venv-int8/$(SCRIPTS)/python -m pip install -q -e . -r benchmarks/requirements-int8.txt
	.venv-int8/$(SCRIPTS)/python benchmarks/quantizers.py build/int8 $(BENCH)
	.venv-int8/$(SCRIPTS)/python benchmarks/int8_steps.py build/int8 $(BENCH)
	.venv-int8/$(SCRIPTS)/python benchmarks/int8_growth.py
	.venv-int8/$(SCRIPTS)/python benchmarks/int8.py build/int8 $(BENCH)

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q -e ".[dev]"
	touch $@

.venv-bench/installed: pyproject.toml benchmarks/requirements.txt
	$(PYTHON) -m venv .venv-bench
	.venv-bench/$(SCRIPTS)/python -m pip install -q . -r benchmarks/requirements.txt
	touch $@
