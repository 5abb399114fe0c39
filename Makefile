PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# The first run compiles the detector's loops. Each test process would otherwise do so at the same time.
COMPILE := $(BIN)/fedids detect tests/stored/run-1/mlp.safetensors tests/stored/run-1/conn.log >/dev/null

.PHONY: install demo cluster chaos regions flower quick test mutations lint wheel bench constraints

install: .venv/installed

demo: .venv/installed
	$(BIN)/fedids demo

cluster: .venv/installed-flare
	$(BIN)/python -m harness.organisations

chaos: .venv/installed-test
	$(BIN)/pytest -s tests/deployment/long_chaos.py

regions: .venv/installed-test
	$(BIN)/pytest -s tests/deployment/long_regions.py

flower: .venv/installed-test
	$(BIN)/pytest -s tests/deployment/long_flower.py

quick: .venv/installed-test
	$(COMPILE)
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m "not slow"

# Many tests wait for servers, so three processes keep two cores busy. The long tests are only imported.
test: .venv/installed-test
	$(BIN)/python -m compileall -q src
	$(COMPILE)
	$(BIN)/pytest --quiet --collect-only tests/deployment/long_*.py
	$(BIN)/pytest --numprocesses 3 --dist loadfile

mutations: .venv/installed-test
	$(COMPILE)
	$(BIN)/python -m harness.mutations

lint: .venv/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Installs each built wheel into a clean environment, and runs it outside the checkout.
wheel: | $(BIN)/python
	set -e; folder=$$(mktemp -d); trap 'rm -rf "$$folder"' EXIT; \
	$(BIN)/python -m pip wheel --quiet --no-deps --wheel-dir "$$folder" . ./sensor; \
	$(PYTHON) -m venv "$$folder/venv"; cd "$$folder"; \
	install="venv/bin/pip install --quiet --no-compile --constraint $(CURDIR)/constraints.txt"; \
	$$install fedids_sensor-*.whl; \
	venv/bin/fedids detect $(CURDIR)/tests/stored/run-1/mlp.safetensors $(CURDIR)/tests/stored/run-1/conn.log \
		--state state --to alerts.jsonl; test -s alerts.jsonl; \
	venv/bin/fedids demo 2>&1 | grep "only detects"; \
	venv/bin/pip uninstall --quiet --yes fedids-sensor; $$install fedids-*.whl; \
	venv/bin/fedids demo

bench: .venv-bench/installed
	taskset -c 0 .venv-bench/bin/python -m benchmarks.training_speed
	.venv-bench/bin/python -m benchmarks.race
	.venv-bench/bin/python -m benchmarks.trees

constraints: | $(BIN)/python
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --extra test --no-header --no-annotate \
		--output-file constraints.txt pyproject.toml

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable ".[console]"
	$(BIN)/python -m compileall -q src
	touch $@

.venv/installed-flare: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable ".[flare]"
	touch $@

.venv/installed-test: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable ".[test]"
	touch $@ .venv/installed .venv/installed-flare

.venv-bench/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/pip install --quiet torch==2.13.0
	.venv-bench/bin/pip install --quiet --constraint constraints.txt --editable ".[flower]"
	touch $@
