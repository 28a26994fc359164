PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal
INCLUDES := import sysconfig, torch; \
	print('-isystem', torch.__path__[0] + '/include', '-isystem', sysconfig.get_path('include'))

# Tests start many interpreters, and each would compile torch anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo gpu-report lint test test-card test-oldest test-pinned sweep format

demo: $(VENV)/.installed
	$(BIN)/memfit compare densenet-bc-100 --input 16x3x32x32 --budget 25%

gpu-report: $(VENV)/.installed-dev
	$(BIN)/python benchmarks/gpu_report.py

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(CXX) -std=c++20 -fsyntax-only -Wall -Wextra -Werror -fvisibility=hidden \
		-DAT_PER_OPERATOR_HEADERS -DTORCH_EXTENSION_NAME=follower \
		$$($(BIN)/python -c "$(INCLUDES)") \
		src/memfit/csrc/module.cpp

test: lint
	$(PYTEST)

# `make test` runs these too, through tests/test_null_card.py.
test-card: $(VENV)/.installed-dev
	PYTHONPATH=benchmarks $(BIN)/python -m nullcard -m pytest tests/card

test-oldest:
	$(MAKE) test-pinned VENV=$(VENV)-oldest PINS="torch==2.11.* torchvision==0.26.*"

test-pinned: $(VENV)/.installed-dev
	$(PYTEST)

sweep: $(VENV)/.installed-dev
	$(PYTEST) --everything

format: $(VENV)/.installed-dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --no-compile -e ".[dev]" $(PINS)
	touch $@
