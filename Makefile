PYTHON ?= python3
BIN := .venv/bin

.PHONY: lab test course lint bench

lab: .venv/installed
	cd notebooks && ../$(BIN)/dplab lab $(ARGS)

test: .venv/installed
	$(BIN)/pytest -n 2 --dist loadfile -m untimed
	$(BIN)/pytest --nbval-lax --nbval-current-env -m "not untimed and not course"

course: .venv/installed
	$(BIN)/pytest -m course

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
