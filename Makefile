PYTHON ?= python3
BIN := .venv/bin
PACKAGES := compiler models plugins_cuda runtime tools
NATIVE := $(shell find plugins_cpu plugins_cuda tests -name '*.h' -o -name '*.cpp' -o -name '*.cu*')
INSTALLED := .venv/.installed
DEMO_BUNDLE := bundles/smollm2
TRITON := build/triton
PEERS := build/peers
OPENVINO := build/openvino
OPENVINO_CORE := openvino==2026.4.1 openvino-tokenizers==2026.4.1.0

# The packages under their installed names, for the linters and the GPU targets.
LINKS := $(PACKAGES:%=build/links/specc/%)

.PHONY: install demo triton triton-demo bench bench-serving compare soak test test-quick pytest test-gpu bench-gpu prove-gpu lint format

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt plugins_cpu/CMakeLists.txt $(filter plugins_cpu/%,$(NATIVE))
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	touch $@

$(DEMO_BUNDLE): | $(INSTALLED)
	$(BIN)/specc compile HuggingFaceTB/SmolLM2-1.7B-Instruct \
		--draft HuggingFaceTB/SmolLM2-135M-Instruct --draft-weights int4 -o $@

demo: $(INSTALLED) $(DEMO_BUNDLE)
	$(BIN)/python examples/demo.py $(DEMO_BUNDLE)

# Triton's Python backend crashes under NumPy 2, so it gets NumPy 1 in front of .venv's packages.
triton: $(TRITON)/.installed

$(TRITON)/.installed: | $(INSTALLED)
	$(BIN)/python -m venv --without-pip $(TRITON)
	$(BIN)/pip --python $(TRITON)/bin/python install --quiet --no-deps 'numpy<2' nvidia-pytriton==0.7.0
	$(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
		> "$$(echo $(TRITON)/lib/python*/site-packages)/specc.pth"
	touch $@

triton-demo: triton $(DEMO_BUNDLE)
	rm -rf bundles/triton/specc
	$(BIN)/specc triton $(DEMO_BUNDLE) -o bundles/triton
	$(TRITON)/bin/python -m specc.tools.serving.triton_server bundles/triton

bench-serving: triton $(DEMO_BUNDLE)
	$(BIN)/python -m specc.tools.serving.bench servers $(DEMO_BUNDLE) $(TRITON)/bin/python
	$(BIN)/python -m specc.tools.serving.bench second-turn $(DEMO_BUNDLE)

bench: $(INSTALLED) $(DEMO_BUNDLE)
	$(BIN)/specc bench $(DEMO_BUNDLE)

# The peers stay out of .venv.
$(PEERS): | $(INSTALLED)
	$(BIN)/pip install --quiet --no-deps --target $@ onnxruntime-genai

# OpenVINO's converter gets an older transformers in front of .venv's packages. It goes without
# torchvision, which would bring another torch, and without telemetry.
$(OPENVINO)/.installed: | $(INSTALLED)
	$(BIN)/python -m venv --without-pip $(OPENVINO)
	$(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
		> "$$(echo $(OPENVINO)/lib/python*/site-packages)/specc.pth"
	$(BIN)/pip --python $(OPENVINO)/bin/python install --quiet --no-compile $(OPENVINO_CORE) \
		'optimum~=2.3.0' 'transformers<5.16' 'huggingface-hub<2' nncf requests
	$(BIN)/pip --python $(OPENVINO)/bin/python install --quiet --no-deps optimum-intel==2.4.0
	$(BIN)/pip --python $(OPENVINO)/bin/python uninstall --quiet --yes openvino-telemetry
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(OPENVINO)/runtime \
		$(OPENVINO_CORE) openvino-genai==2026.4.1.0
	touch $@

compare: $(INSTALLED)
	-$(MAKE) --no-print-directory --silent --keep-going $(PEERS) $(OPENVINO)/.installed
	PYTHONPATH=$(abspath $(PEERS)):$(abspath $(OPENVINO))/runtime \
		$(BIN)/python -m specc.tools.compare --openvino $(OPENVINO) $(ARGS)

# The tests start many processes, which must be able to keep their bytecode.
PYTEST := PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadgroup

test: triton
	@$(MAKE) --no-print-directory --jobs 2 lint pytest

pytest: triton
	$(PYTEST) --no-skips

# These touch every layer, and download nothing.
QUICK := compiler/lowering compiler/test_compile.py models/test_families.py \
	plugins_cpu/test_library.py released \
	runtime/bundle/test_contract.py runtime/engines/cpu runtime/engines/cuda runtime/execution \
	runtime/scheduling/test_scheduler.py runtime/speculation/test_exactness.py \
	runtime/speculation/test_tree.py runtime/store runtime/test_client.py runtime/test_generate.py \
	runtime/text/test_text.py tools/cli/test_chat.py tools/prompts tools/serving/test_privacy.py

test-quick: $(INSTALLED)
	$(PYTEST) $(QUICK:%=tests/%)

soak: $(INSTALLED)
	SPECC_SOAK_REQUESTS=20000 $(BIN)/pytest --quiet -s tests/runtime/scheduling/test_failures.py -k soak

# These install nothing: they use $(PYTHON) as it is, with its CUDA build of torch.
test-gpu: | $(LINKS)
	PYTHONPATH=$(CURDIR)/build/links:$$PYTHONPATH $(PYTHON) -m pytest -m gpu --require-gpu

bench-gpu: | $(LINKS)
	PYTHONPATH=$(CURDIR)/build/links:$$PYTHONPATH $(PYTHON) -m specc.tools.gpu.bench

prove-gpu: | $(LINKS)
	PYTHONPATH=$(CURDIR)/build/links:$$PYTHONPATH $(PYTHON) -m specc.tools.bench.gpu.prove

build/links/specc/%:
	@mkdir -p $(@D)
	@ln -sfn ../../../$* $@

lint: $(INSTALLED) | $(LINKS)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	@$(BIN)/clang-format --dry-run --Werror $(NATIVE)
	PYTHONPATH=build/links $(BIN)/lint-imports --no-cache
	$(BIN)/mypy -p specc
	$(BIN)/mypy examples

format: $(INSTALLED)
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	@$(BIN)/clang-format -i $(NATIVE)

include deploy/wheels.mk
