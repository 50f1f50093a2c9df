# Each target makes the virtual environment that it needs. With a GPU, pip's torch build uses it.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin
BUILD_INPUTS := pyproject.toml setup.py $(shell find csrc -type f)

.PHONY: install demo test lint bench gpu-check clean

install: $(VENV)/.package

demo: $(VENV)/.package
	$(BIN)/python examples/demo.py demo $(ARGS)

# Under PYTHONDONTWRITEBYTECODE, each of the tests' many processes would otherwise compile the sources again.
test: $(VENV)/.extra-test
	$(BIN)/python -m compileall -q megafp8 tests benchmarks tools
	$(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist worksteal $(ARGS)

lint: $(VENV)/.extra-lint $(VENV)/.extra-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.extra-bench
	$(BIN)/python -m benchmarks.peers $(ARGS)

# This one needs no network: it runs on the torch that is already there, as in NVIDIA's image.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check $(ARGS)

clean:
	rm -rf $(VENV) build demo megafp8/*/*.so

$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(TORCH)
	touch $@

$(VENV)/.package: $(VENV)/.torch $(BUILD_INPUTS)
	$(BIN)/pip install --quiet $(TORCH) --editable .
	touch $@

# The package is in place by now, so an extra's requirements are installed without building it again.
$(VENV)/.extra-%: $(VENV)/.package
	$(BIN)/pip install --quiet $(TORCH) "megafp8[$*]"
	touch $@
