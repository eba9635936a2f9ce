PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
LANES ?= -n 3 --dist loadgroup --no-loadscope-reorder

.PHONY: bench demo test test-full lint test-programs

demo: $(VENV)/installed
	$(BIN)/serviced-sched up examples/demo.yaml --hosts 3

# Downloads wait for the network while the linters use the CPU, so they run side by side.
test:
	$(MAKE) -j 2 lint test-programs
	$(BIN)/pytest $(LANES)

test-full: lint
	scripts/install-test-programs --full
	$(BIN)/pytest $(LANES) -m ''
	$(BIN)/python -m tests.support.current_docker $(BIN)/pytest -m '' tests/runtime

bench: $(VENV)/installed-dev
	scripts/install-test-programs --peers
	PATH="$(CURDIR)/.tools/bin:$$PATH" $(BIN)/python benchmarks/compare.py --timeout 600 --chart docs/images/throughput.svg

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-programs:
	scripts/install-test-programs

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $(VENV)/installed $@
