PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest -q -n 2 --dist worksteal

.PHONY: train quick test lint

train: .venv/requirements.txt
	$(BIN)/python train.py $(ARGS)

# It ends by naming its slowest tests. Mark one as slow if it takes more than two seconds.
quick: .venv/requirements-dev.txt
	$(PYTEST) --quick --durations 5 $(ARGS)

test: .venv/requirements-dev.txt
	$(PYTEST) $(ARGS)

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
