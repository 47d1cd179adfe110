PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint backbone

demo: backbone
	$(BIN)/scopenode demo

test: backbone lint
	$(BIN)/pytest

lint: .venv
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

backbone: .venv
	$(BIN)/scopenode models install

# The marker is written last, so an interrupted set-up is repeated.
.venv: .venv/installed ;
.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
