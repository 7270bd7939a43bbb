PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt

.PHONY: run test lint bench soak

run: $(VENV)/.installed
	@exec $(BIN)/slot-router $(ARGS)

# The tests start a thousand processes, which must not each compile the package.
test: $(VENV)/.installed-dev
	@$(BIN)/python -m compileall -q router admin soak tests/support tests/contrib/tasks.py
	$(BIN)/python -m pytest -n 6 --dist worksteal $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.installed-dev
	$(BIN)/python -m benchmarks $(ARGS)

soak: $(VENV)/.installed-dev
	$(BIN)/python -m soak $(ARGS)

.env:
	umask 077 && $(PYTHON) -c 'import secrets; [print(f"{name}={secrets.token_hex(32)}") for name in ("ROUTER_TOKEN", "POSTGRES_PASSWORD")]' > $@

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) -e .
	@touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(INSTALL) -e '.[dev]'
	@touch $@
