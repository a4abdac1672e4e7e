PYTHON ?= python3
VENV ?= .venv
# Installed first, so that another build can be chosen:
#   make test TORCH="torch --index-url URL"
TORCH ?= torch==2.13.0
DEVICE ?= cpu
# Passed on to pytest, the benchmark, the chaos run or the fuzzer.
ARGS ?=

BIN := $(VENV)/bin
# CI's log needs no progress bars.
PIP_INSTALL := $(BIN)/pip install $(if $(CI),--quiet)
# A file's tests share their processes, so they stay together. tests/conftest.py orders the files.
# Many tests wait for a lease or a service, so it takes three at a time to keep two cores busy.
PYTEST := $(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder
INSTALLED := $(VENV)/.installed-test
DEMO_MODEL := hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english

.PHONY: install demo test test-slow test-all test-packaging test-newest-torch test-lowest test-gpu lint bench chaos fuzz

install: $(INSTALLED)

# The name ends in the extra to install.
$(VENV)/.installed-%: pyproject.toml
	@echo "Installing graphmill[$*] into $(VENV). The first time takes a few minutes."
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(PIP_INSTALL) $(TORCH)
	$(PIP_INSTALL) --editable ".[$*]"
	@touch $@

demo: $(VENV)/.installed-hf
	$(BIN)/graphmill run $(DEMO_MODEL) examples/reviews.csv -o scored.csv

test: $(INSTALLED)
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: $(INSTALLED)
	$(PYTEST) -m slow $(ARGS)

test-all: $(INSTALLED)
	$(PYTEST) $(ARGS)

test-packaging:
	.ci/packaging

# Installs a second torch, of several GB.
test-newest-torch: $(INSTALLED)
	VENV=$(VENV) .ci/newest-torch $(ARGS)

test-lowest: $(INSTALLED)
	VENV=$(VENV) .ci/lowest --numprocesses 2 --dist loadfile $(ARGS)

test-gpu: $(INSTALLED)
	$(BIN)/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('torch finds no GPU')"
	CI= GRAPHMILL_TEST_DEVICE=cuda:0 $(BIN)/pytest tests/worker tests/system $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports
	$(BIN)/mypy

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks --device $(DEVICE) $(ARGS)

chaos: $(INSTALLED)
	$(BIN)/python -m tests.chaos $(ARGS)

fuzz: $(INSTALLED)
	nice $(BIN)/python -m tests.fuzz $(ARGS)
