PYTHON ?= python3
BIN := .venv/bin
NOTEBOOKS := $(wildcard notebooks/*.py)
export PATH := $(abspath $(BIN)):$(PATH)

.PHONY: setup demo lab test test-unit test-notebooks lint bench sync

setup: .venv/built

.venv/built: pyproject.toml constraints.txt $(wildcard native/CMakeLists.txt native/*/*)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -c constraints.txt -e ".[dev]"
	touch $@

demo: setup
	$(BIN)/workbench demo

lab: setup
	$(BIN)/jupyter lab notebooks --ip=127.0.0.1 --LabApp.news_url=None \
		--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate $(ARGS)

test: test-unit test-notebooks

test-unit: setup
	$(BIN)/pytest -q tests --ignore tests/benchmarks

# WORKBENCH_SHORT=1 makes each notebook take fewer steps. WORKBENCH_SHORT=0 runs them in full.
test-notebooks: setup
	$(BIN)/pytest -q tests/test_notebooks.py
	WORKBENCH_SHORT=$${WORKBENCH_SHORT:-1} $(BIN)/pytest -q --nbmake --nbmake-timeout=1800 \
		--durations=0 $(NOTEBOOKS:.py=.ipynb)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# make bench [FILTER=expression] [GSM8K=path]
bench: setup
	mkdir -p .benchmarks
	$(BIN)/pytest -q tests/benchmarks -k "$(FILTER)" -rs --benchmark-quiet \
		--benchmark-json=.benchmarks/latest.json

sync: setup
	$(BIN)/jupytext --sync $(NOTEBOOKS)
