PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

TARGET := HuggingFaceTB/SmolLM2-1.7B-Instruct
DRAFT := HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT := Write a Python function that merges two sorted lists.
KERNEL_SOURCES := $(wildcard intel_spec/kernels/csrc/*/*.?pp)

.PHONY: demo test lint format

demo: out/intel_spec.json
	@printf '\n== Plain decoding\n'
	@$(BIN)/intel-spec generate -m out -p "$(PROMPT)" --no-speculate
	@printf '\n== Speculative decoding\n'
	@$(BIN)/intel-spec generate -m out -p "$(PROMPT)"

test: $(VENV)/installed
	$(BIN)/pytest -q $(PYTEST_ARGS)

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(KERNEL_SOURCES)

format: $(VENV)/installed
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	$(BIN)/clang-format -i $(KERNEL_SOURCES)

out/intel_spec.json: | $(VENV)/installed
	$(BIN)/intel-spec export -m $(TARGET) --draft-model $(DRAFT) out

demo: | $(VENV)/installed

# Installing again rebuilds the kernels.
$(VENV)/installed: pyproject.toml intel_spec/kernels/csrc/CMakeLists.txt $(KERNEL_SOURCES)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@
