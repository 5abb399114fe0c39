PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: install demo cluster chaos test lint

install: .venv/installed

demo: .venv/installed
	$(BIN)/fedids demo

cluster: .venv/installed-flare
	$(BIN)/python -m fedids.experiments.cluster

chaos: .venv/installed-test
	$(BIN)/pytest -s tests/deployment/long_chaos.py

test: .venv/installed-test
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: .venv/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable ".[console]"
	touch $@

.venv/installed-flare: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable ".[flare]"
	touch $@

.venv/installed-test: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable ".[test]"
	touch $@ .venv/installed .venv/installed-flare
