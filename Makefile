PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
PYTEST = OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist worksteal

.PHONY: demo test test-slow test-all lint

# A shape's class depends on neither its colours nor its orientation, so the augmentations vary both fully.
# The demo only classifies, so it has no dense loss.
demo: $(VENV)/.base
	$(BIN)/fastssl train --data shapes --recipe cpu --backbone convnet --batch-size 128 --branches 3 --geo affine --dense-weight 0 --size 20 --scales 0.8 --min-area 0.6 --jitter 0.8 0.8 0.8 0.5 --grey 0.8 --solarise 0.8 --quarter-turns 1 --max-steps 279 --eval-every 1 --out runs/demo
	$(BIN)/fastssl eval runs/demo
	$(BIN)/fastssl report runs/demo

test: $(VENV)/.dev
	$(PYTEST) -m 'not slow'

test-slow: $(VENV)/.dev
	$(PYTEST) -m slow

test-all: test test-slow

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e .
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e '.[dev]'
	touch $@ $(VENV)/.base
