# Each target sets up what it needs in $(VENV). Choose the interpreter with, for example, PYTHON=python3.13.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test lint docs benchmark faults fuzz differential frameworks maxtext lowest
.PRECIOUS: $(VENV)/.has-%

demo: $(VENV)/.has-examples $(VENV)/.has-fast
	$(BIN)/python examples/train_lm.py $(ARGS)

test: $(VENV)/.has-test $(VENV)/tokenizers-1
	JAXSTREAM_TOKENIZERS_1=$(VENV)/tokenizers-1 $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal $(ARGS)

lint: $(VENV)/.has-test $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.has-docs
	$(BIN)/mkdocs build --strict

benchmark: $(VENV)/.has-benchmark $(VENV)/tokenizers-1
	JAXSTREAM_TOKENIZERS_1=$(VENV)/tokenizers-1 $(BIN)/python -m benchmarks $(ARGS)

# Tunix holds other packages to old versions, so these tests have an environment of their own.
frameworks:
	$(MAKE) VENV=$(VENV)-frameworks $(VENV)-frameworks/.has-frameworks
	$(VENV)-frameworks/bin/python -m pytest tests/frameworks $(ARGS)

# MaxText needs Python 3.12 and many packages, so it has an environment of its own too.
MAXTEXT_PYTHON ?= python3.12
maxtext:
	$(MAKE) PYTHON=$(MAXTEXT_PYTHON) VENV=$(VENV)-maxtext $(VENV)-maxtext/.has-maxtext
	$(VENV)-maxtext/bin/python -m pytest tests/frameworks/test_maxtext.py $(ARGS)

# The lowest versions that pyproject.toml allows have an environment of their own too. ARGS may name some extras.
lowest: $(VENV)/.has-lowest
	$(BIN)/python .ci/lowest.py $(VENV)-lowest $(ARGS)

KILLS ?= 100
faults: $(VENV)/.has-test
	JAXSTREAM_KILLS=$(KILLS) $(BIN)/python -m pytest -s tests/faults

CASES ?= 1000
fuzz: $(VENV)/.has-test
	JAXSTREAM_FUZZ=$(CASES) $(BIN)/python -m pytest -n auto tests/fuzz

DEFINITIONS ?= 4000
differential: $(VENV)/.has-test
	JAXSTREAM_DEFINITIONS=$(DEFINITIONS) $(BIN)/python -m pytest tests/differential

# transformers holds tokenizers below 1.0, so that version goes in a folder of its own.
$(VENV)/tokenizers-1: | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --no-deps --target $@ 'tokenizers>=1'

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "jaxstream needs Python 3.11 or later; set PYTHON=")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[$*]'
	@touch $@
