PYTHON ?= python3
VENV ?= .venv
SCRIPTS := $(if $(filter Windows_NT,$(OS)),Scripts,bin)
BIN := $(VENV)/$(SCRIPTS)
BUILD_TOOLS := hatchling editables

.PHONY: demo test lint test-oldest test-newest constraints bench bench-int8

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

test-oldest: RESOLUTION := lowest-direct
test-newest: RESOLUTION := highest
test-oldest test-newest: test-%:
	$(PYTHON) -m venv --clear .venv-$*
	.venv-$*/$(SCRIPTS)/python -m pip install -q uv
	.venv-$*/$(SCRIPTS)/python -m uv pip install -q --resolution $(RESOLUTION) -e ".[dev]"
	.venv-$*/$(SCRIPTS)/python -m pytest -q -n auto

# Pins the newest versions, for every Python and platform. Run `make lint test` before you commit the result.
constraints:
	$(PYTHON) -m venv .venv-uv
	.venv-uv/$(SCRIPTS)/python -m pip install -q uv
	printf '%s\n' $(BUILD_TOOLS) | .venv-uv/$(SCRIPTS)/python -m uv pip compile -q pyproject.toml - --extra dev \
		--upgrade --universal --python-version 3.11 --no-annotate --no-emit-package bnfold \
		--custom-compile-command "make constraints" -o constraints.txt

# bnfold is installed beside its peers, so that every tool imports the same onnx.
bench: .venv-bench/installed .venv-export/installed
	.venv-export/$(SCRIPTS)/python benchmarks/export.py build/networks
	.venv-bench/$(SCRIPTS)/python -m pip install -q --no-deps --force-reinstall .
	.venv-bench/$(SCRIPTS)/python benchmarks/fusers.py --networks build/networks $(BENCH)
	.venv-bench/$(SCRIPTS)/python benchmarks/kernels.py

bench-int8:
	$(PYTHON) -m venv .venv-int8
	.venv-int8/$(SCRIPTS)/python -m pip install -q -e . -r benchmarks/requirements-int8.txt
	.venv-int8/$(SCRIPTS)/python benchmarks/quantizers.py build/int8 $(BENCH)
	.venv-int8/$(SCRIPTS)/python benchmarks/int8_steps.py build/int8 $(BENCH)
	.venv-int8/$(SCRIPTS)/python benchmarks/int8_growth.py
	.venv-int8/$(SCRIPTS)/python benchmarks/int8.py build/int8 $(BENCH)

# An isolated build would ignore the constraints, so the build tools are installed first.
$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q -c constraints.txt $(BUILD_TOOLS)
	$(BIN)/python -m pip install -q -c constraints.txt --no-build-isolation -e ".[dev]"
	touch $@

.venv-bench/installed: pyproject.toml benchmarks/requirements.txt
	$(PYTHON) -m venv .venv-bench
	.venv-bench/$(SCRIPTS)/python -m pip install -q . -r benchmarks/requirements.txt
	touch $@

.venv-export/installed: benchmarks/requirements-export.txt
	$(PYTHON) -m venv .venv-export
	.venv-export/$(SCRIPTS)/python -m pip install -q -r benchmarks/requirements-export.txt
	touch $@
