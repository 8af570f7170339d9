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
SERVER_PYTEST := PYTHONPATH=$(CURDIR)/.venv/servers $(PYTEST) --forbid-skips

# Through the environment, so that the shell does not read the prompt's quotes.
export MODEL PROMPT

.PHONY: demo test test-compile test-versions test-servers lint clean

demo: .venv/installed
	$(BIN)/moekit generate "$$MODEL" "$$PROMPT"

# The tests that hold Granite run in one process: each copy takes up to 6 GB.
test: .venv/installed-dev
	$(PYTEST) --dist worksteal -m "not model" --ignore tests/kernels/test_compile.py
	$(BIN)/python -m pytest --quiet -m model

# Every kernel, for each GPU that it claims. It needs none of them.
test-compile: .venv/installed-dev
	$(PYTEST) --dist worksteal tests/kernels/test_compile.py

# The other ends of the supported ranges: the newest Triton, vLLM's, and the oldest transformers.
# First, the transports' libraries, which cannot be imported without GPUs, against their doubles'
# signatures, and the FlashInfer backend against the parts of that library that run on a CPU.
test-versions: .venv/installed-dev
	rm -rf .venv/transports
	$(BIN)/python -m pip download --quiet --disable-pip-version-check --dest .venv/transports \
		--no-deps --python-version 3.11 --platform manylinux_2_28_x86_64 \
		sgl-deep-ep==0.1.2.post1 flashinfer-python==0.7.8 mooncake-transfer-engine==0.3.14
	$(BIN)/python tests/parallel/doubles/signatures.py .venv/transports/*.whl | \
		diff tests/parallel/doubles/signatures.json -
	$(BIN)/python -m zipfile --extract .venv/transports/flashinfer*.whl .venv/transports/flashinfer
	$(INSTALL) --no-compile --no-warn-conflicts --target .venv/transports/flashinfer \
		apache-tvm-ffi einops nvidia-ml-py requests tabulate
	PYTHONPATH=$(CURDIR)/.venv/transports/flashinfer $(PYTEST) --numprocesses 0 --forbid-skips \
		tests/backends/test_flashinfer_wheel.py
	$(INSTALL) --upgrade --no-deps --target .venv/newest-triton triton
	PYTHONPATH=$(CURDIR)/.venv/newest-triton $(PYTEST) tests/kernels/test_compile.py
	$(INSTALL) --upgrade --no-deps --target .venv/vllm-triton 'triton==3.8.*'
	PYTHONPATH=$(CURDIR)/.venv/vllm-triton $(PYTEST) tests/kernels/test_compile.py \
		-k 'sm90 or blackwell'
	PYTHONPATH=$(CURDIR)/.venv/vllm-triton TRITON_INTERPRET=1 $(PYTEST) --forbid-skips \
		--numprocesses 0 tests/kernels/test_block_scaled.py
	$(INSTALL) --upgrade --no-warn-conflicts --target .venv/oldest-transformers 'transformers==5.17.*'
	PYTHONPATH=$(CURDIR)/.venv/oldest-transformers $(PYTEST) -m "not model" \
		-p no:huggingface_hub tests/checkpoints tests/cli tests/integrations

# The plug-ins in the servers' own layers, where there is no GPU. Each server patches PyTorch and
# transformers, so they do not share a process.
test-servers: .venv/installed-servers
	$(SERVER_PYTEST) tests/integrations/test_vllm*.py
	$(SERVER_PYTEST) --numprocesses 0 tests/integrations/test_sglang.py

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

# The servers' requirements are gigabytes of CUDA libraries, and two different releases of torch.
# The second list is what their MoE layers import.
.venv/installed-servers: .venv/installed-dev Makefile
	rm -rf .venv/servers
	$(INSTALL) --no-compile --target .venv/servers --no-deps \
		vllm==0.35.0 sglang==1.0.1 xgrammar==0.2.9 gguf
	$(INSTALL) --no-compile --target .venv/servers --no-warn-conflicts \
		aiohttp apache-tvm-ffi==0.1.11 blake3 cachetools cbor2 cloudpickle dill einops jsonschema \
		llguidance meteorjson msgspec openai opentelemetry-api partial-json-parser \
		prometheus-client py-cpuinfo pybase64 pyzmq requests sentencepiece tiktoken uvloop xxhash \
		zstandard
	touch $@
