PYTHON ?= python3
BIN := .venv/bin

.PHONY: lab test test-slow lint bench

lab: .venv/installed
	cd notebooks && ../$(BIN)/dplab lab $(ARGS)

test: .venv/installed
	$(BIN)/pytest -n 2 --dist loadfile --nbval-lax --nbval-current-env -m "untimed and not slow"
	$(BIN)/pytest -m "not untimed and not slow"

test-slow: .venv/installed
	$(BIN)/pytest -m slow

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[bench]'
	$(BIN)/python -m benchmarks $(ARGS)

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --no-compile --constraint constraints.txt --editable '.[dev]'
	touch $@
