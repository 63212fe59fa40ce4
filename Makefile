PYTHON ?= python3
VENV ?= .venv

.PHONY: install demo serve test lint bench

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet --disable-pip-version-check --editable '.[dev]'
	touch $@

demo: install
	$(VENV)/bin/python examples/demo.py

serve: install
	$(VENV)/bin/kiln serve $(ARGS)

test: install
	$(VENV)/bin/python -m pytest -n auto $(ARGS)

lint: install
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

bench: install
	$(VENV)/bin/python -m benchmarks.speed $(ARGS)
