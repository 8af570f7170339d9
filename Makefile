# Every target sets up what it needs in .venv. It takes Python 3.11 or later and the network.

PYTHON ?= python3
MODEL ?= ibm-granite/granite-3.1-1b-a400m-instruct
PROMPT ?= In two sentences, what is a mixture-of-experts neural network?
WORKERS ?= 2
# The newest torch for a GPU. Without one, the release that the CPU figures were measured on.
TORCH ?= $(if $(shell nvidia-smi -L 2>/dev/null | grep '^GPU'),torch>=2.11,torch==2.13.0)

BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest --quiet --numprocesses $(WORKERS)

# Through the environment, so that the shell does not read the prompt's quotes.
export MODEL PROMPT

.PHONY: demo test test-versions lint clean

demo: .venv/installed
	$(BIN)/moekit generate "$$MODEL" "$$PROMPT"

# The tests that hold Granite run in one process: each copy takes up to 6 GB.
test: .venv/installed-dev
	$(PYTEST) -m "not model"
	$(BIN)/python -m pytest --quiet -m model

# The other ends of the supported ranges: the newest Triton and the oldest transformers.
test-versions: .venv/installed-dev
	$(INSTALL) --upgrade --no-deps --target .venv/newest-triton triton
	PYTHONPATH=$(CURDIR)/.venv/newest-triton $(PYTEST) tests/kernels/test_compile.py
	$(INSTALL) --upgrade --no-warn-conflicts --target .venv/oldest-transformers 'transformers==5.17.*'
	PYTHONPATH=$(CURDIR)/.venv/oldest-transformers $(PYTEST) -m "not model" \
		-p no:huggingface_hub tests/checkpoints tests/cli tests/integrations

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

clean:
	rm -rf .venv

# A CUDA build of torch brings its own Triton. Beside a CPU build, the tests interpret and compile
# the kernels with 3.6, the version that the GPU figures were measured on.
.venv/installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("moekit needs Python 3.11 or later; name one with PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	@echo "Installing torch and transformers into .venv, which takes a few minutes."
	$(INSTALL) '$(TORCH)'
	[ "$$(uname)" != Linux ] || $(BIN)/python -c 'import triton' 2>/dev/null || \
		$(INSTALL) 'triton==3.6.*'
	$(INSTALL) --editable '.[models]'
	touch $@

.venv/installed-dev: .venv/installed
	$(INSTALL) --editable '.[dev]'
	touch $@
