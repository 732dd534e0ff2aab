# Each target first sets up .venv, for which it needs only Python 3.11 or later.
PYTHON ?= python3
DEVICE ?= cpu
BIN := .venv/bin

.PHONY: demo test lint

demo: .venv/installed-examples
	RLX_DEVICE=$(DEVICE) $(BIN)/python examples/08_gpt2.py

test: .venv/installed-dev
	$(BIN)/python -m pytest -n 2

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

ifeq ($(filter cpu reference,$(DEVICE)),)
demo: .venv/installed-$(firstword $(subst :, ,$(DEVICE)))
endif

.venv/pyvenv.cfg:
	$(PYTHON) -m venv .venv

# The stem names an extra in pyproject.toml.
.venv/installed-%: pyproject.toml | .venv/pyvenv.cfg
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
