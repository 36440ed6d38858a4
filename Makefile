PYTHON ?= python3
BIN := .venv/bin

.PHONY: train test lint

train: .venv/requirements.txt
	$(BIN)/python train.py $(ARGS)

test: .venv/requirements-dev.txt
	$(BIN)/python -m pytest -q -n 2 $(ARGS)

lint: .venv/requirements-dev.txt
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy *.py $(dir $(wildcard */__init__.py)) examples bench

# A copy of each requirements file records what is installed.
.venv/requirements-dev.txt: .venv/requirements.txt
.venv/%.txt: %.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -r $<
	cp $< $@
