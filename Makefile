PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test test-unit lint constraints

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Sentmill needs Python 3.11 or newer: run make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	@touch $@

# Keeps its ledger and output inside .venv, so it touches none of your own jobs.
demo: install
	SENTMILL_CONFIG=/dev/null SENTMILL_BROKER_URL= SENTMILL_DATABASE_URL= SENTMILL_STORAGE_URL= SENTMILL_HOME=.venv/demo \
		$(BIN)/sentmill score relatedness examples/pairs.csv -o .venv/demo/scored.csv --overwrite
	@cat .venv/demo/scored.csv

# Three workers keep two cores busy, because many tests wait for leases and timeouts.
test: install
	$(BIN)/pytest --numprocesses 3 --dist worksteal

test-unit: install
	$(BIN)/pytest --numprocesses 2 --dist worksteal tests/unit

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Pins what .venv holds now. torch's own build tag and its CUDA libraries vary by machine, so they are left out.
constraints:
	(echo '# The development environment, as written by `make constraints`.'; \
		$(BIN)/pip freeze --exclude-editable | sed -E 's/\+[a-z0-9.]+$$//' | grep -Ev '^(nvidia|cuda|triton)') > constraints.txt
