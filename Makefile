PYTHON ?= python3
BIN := .venv/bin
PACKAGES := $(shell find api cluster graph partition runtime -type f -not -path '*/__pycache__/*')
# The development install is a tree of links, so it is made again whenever the list of files changes.
INSTALLED := .venv/installed-$(firstword $(shell echo $(sort $(PACKAGES)) | cksum))
# A plain install compiles bytecode too, so that actors start sooner. Each development install removes it.
install = $(BIN)/pip install --quiet --editable '$(1)' --config-settings editable_mode=strict \
	&& $(BIN)/python -m compileall -q build

.PHONY: setup demo test lint bench

setup: $(INSTALLED) .venv/dev

demo: $(INSTALLED)
	$(BIN)/sparcel demo

test: setup
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The variables select a slower BLAS kernel where they are set, for Sparcel but not for its peers.
bench: $(INSTALLED) .venv-peers/installed
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python benchmarks/speed.py --peers .venv-peers/bin/python
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python benchmarks/overheads.py
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python benchmarks/variations.py

.venv-peers/installed: benchmarks/peers/requirements.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet --requirement $<
	touch $@

$(BIN)/python:
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Sparcel needs Python 3.11 or later")'
	$(PYTHON) -m venv .venv

$(INSTALLED): pyproject.toml | $(BIN)/python
	$(call install,.)
	rm -f .venv/installed-* && touch $@

.venv/dev: pyproject.toml | $(INSTALLED)
	$(call install,.[dev])
	touch $@
