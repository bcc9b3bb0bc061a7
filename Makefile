JOBS ?= 2
BIN := .venv/bin
# Workers of one thread each get more done than one worker with them all.
PYTEST := OMP_NUM_THREADS=1 MKL_NUM_THREADS=1 $(BIN)/pytest -q -n $(JOBS) -p no:benchmark
NOTEBOOKS := $(wildcard notebooks/*.py)
SOURCES := pyproject.toml constraints.txt $(wildcard native/CMakeLists.txt native/*/*)
export PATH := $(abspath $(BIN)):$(PATH)

.PHONY: setup demo lab test test-unit test-notebooks test-vllm test-install lint docs bench sync

setup: .venv/built

# The demo and the notebooks each install only what they need. The tests need everything.
.venv/built: $(SOURCES)
	scripts/set-up dev
	touch .venv/built-demo .venv/built-lab $@

.venv/built-lab: $(SOURCES)
	scripts/set-up data,gym,lab,ray
	touch .venv/built-demo $@

.venv/built-demo: $(SOURCES)
	scripts/set-up
	touch $@

demo: .venv/built-demo
	$(BIN)/workbench demo

lab: .venv/built-lab
	$(BIN)/jupyter lab notebooks --ip=127.0.0.1 --LabApp.news_url=None \
		--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate $(ARGS)

test: test-unit test-notebooks

test-unit: setup
	$(PYTEST) --dist worksteal --durations=10 tests --ignore tests/benchmarks --ignore tests/vllm \
		-o faulthandler_timeout=600 -o faulthandler_exit_on_timeout=true

# WORKBENCH_SHORT=1 makes each notebook take fewer steps. WORKBENCH_SHORT=0 runs them in full.
test-notebooks: setup
	$(BIN)/pytest -q tests/test_notebooks.py
	WORKBENCH_SHORT=$${WORKBENCH_SHORT:-1} $(PYTEST) --nbmake --nbmake-timeout=1800 \
		--maxschedchunk=1 --durations=0 $(NOTEBOOKS:.py=.ipynb)

# In an environment of its own. The first time, this builds vLLM for the CPU.
test-vllm:
	scripts/test-vllm

# make test-install [FROM="wheel sdist git"]
test-install: setup
	.ci/install $(FROM)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Runs each notebook whose code has changed, in full. make docs TUTORIALS="02 06" runs only those.
docs: setup
	$(BIN)/python docs/_ext/gallery.py $(TUTORIALS)
	$(BIN)/sphinx-build -q -W -E docs docs/_build/html
	@echo "Open docs/_build/html/index.html"

# make bench [FILTER=expression] [GSM8K=path]
bench: setup
	mkdir -p .benchmarks
	$(BIN)/pytest -q tests/benchmarks -k "$(FILTER)" -rs --benchmark-quiet \
		--benchmark-json=.benchmarks/latest.json

# With no kernel named, JupyterLab asks for one each time that a notebook is opened.
sync: setup
	$(BIN)/jupytext --sync $(NOTEBOOKS) --update-metadata \
		'{"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}'
