PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup demo test lint bench

setup: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[all,dev]'
	touch $@

demo: setup
	$(BIN)/manyarms run experiments/bandit.yaml
	$(BIN)/manyarms run experiments/bandit.yaml --set engine=rllib
	$(BIN)/manyarms run experiments/fedex.yaml

test: setup
	$(BIN)/pytest

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

bench: setup .venv/.peers
	$(BIN)/python -m benchmarks.bandit_speed
	$(BIN)/python -m benchmarks.bandit_memory
	$(BIN)/python -m benchmarks.bandit_quality
	$(BIN)/python -m benchmarks.fedex_quality

.venv/.peers: benchmarks/requirements.txt .venv/.installed
	$(BIN)/pip install --quiet --constraint constraints.txt --requirement $<
	touch $@
