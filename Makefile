PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin
export HF_HUB_DISABLE_TELEMETRY := 1

.PHONY: run lab gpu lint test test-full

run: .venv/installed
	$(BIN)/labkit run

lab: .venv/installed
	$(BIN)/jupyter lab --ip 127.0.0.1 --LabApp.news_url=None notebooks \
		--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate

# vLLM pins its own torch, so pip may replace the one that is installed.
gpu: .venv/installed
	$(BIN)/pip install --editable ".[vllm]"

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Few tests fill two cores, so two run at once, on one thread each.
test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest -m "not slow" --numprocesses 2 --dist worksteal

test-full: lint
	$(BIN)/pip install --quiet --editable ".[ray,textworld]" playwright
	$(BIN)/pytest

.venv/installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "labkit needs Python 3.11 or later: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)" --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
