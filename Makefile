PYTHON ?= python3
BIN := .venv/bin
ROOMS := compiler models runtime tools
NATIVE := $(shell find plugins_cpu tests -name '*.h' -o -name '*.cpp')
INSTALLED := .venv/.installed
DEMO_BUNDLE := bundles/smollm2

.PHONY: install demo bench test lint format

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt plugins_cpu/CMakeLists.txt $(NATIVE)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

$(DEMO_BUNDLE): | $(INSTALLED)
	$(BIN)/specc compile HuggingFaceTB/SmolLM2-1.7B-Instruct \
		--draft HuggingFaceTB/SmolLM2-135M-Instruct -o $@

demo: $(INSTALLED) $(DEMO_BUNDLE)
	$(BIN)/python examples/demo.py $(DEMO_BUNDLE)

bench: $(INSTALLED) $(DEMO_BUNDLE)
	$(BIN)/specc bench $(DEMO_BUNDLE)

test: lint
	$(BIN)/pytest

# mypy sees the rooms under their installed names through a folder of links.
lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	@$(BIN)/clang-format --dry-run --Werror $(NATIVE)
	mkdir -p build/types/specc
	for room in $(ROOMS); do ln -sfn ../../../$$room build/types/specc/$$room; done
	$(BIN)/mypy -p specc
	$(BIN)/mypy examples

format: $(INSTALLED)
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	@$(BIN)/clang-format -i $(NATIVE)
