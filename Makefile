# Needs only Python 3 and make. uv finds or fetches Python 3.12.
BIN := .venv/bin
UV := .bootstrap/bin/uv

.PHONY: setup quickstart test lint test-slow test-gpu constraints

setup: .venv/.installed

$(UV):
	python3 -m venv .bootstrap
	.bootstrap/bin/python -m pip install --quiet --disable-pip-version-check uv==0.14.0

.venv/.installed: pyproject.toml constraints.txt | $(UV)
	$(UV) venv --quiet --allow-existing .venv
	$(UV) pip install --quiet --python $(BIN)/python --constraint constraints.txt --editable '.[dev]'
	touch $@

quickstart: setup
	$(BIN)/midtrain run quickstart

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest -m "not slow and not gpu"

test-slow: setup
	$(BIN)/pytest -m "slow and not gpu"

test-gpu: setup
	$(BIN)/pytest -m gpu

constraints: | $(UV)
	$(UV) pip compile --quiet pyproject.toml --extra dev --no-header --no-annotate --output-file constraints.txt
