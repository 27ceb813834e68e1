# Each target sets up what it needs. Environments live in CACHE, outside the checkout, because torch is several GB.
PYTHON ?= python3
CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/nybble
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)

VENV := $(CACHE)/venv
LLAMA := $(CACHE)/llama.cpp
export PATH := $(VENV)/bin:$(PATH):$(LLAMA)/bin

CPP_FILES = $(shell find include src python/bindings tests/cpp examples -name '*.cpp' -o -name '*.hpp' -o -name '*.[ch]')
PIP := "$(VENV)/bin/python" -m pip install --quiet
INSTALL := $(PIP) --no-build-isolation -C build-dir=build/wheel

DEMO_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
DEMO_SPARE := openai-community/gpt2
DEMO_PROMPT := Explain in two sentences why the sky is blue.

.PHONY: demo test bench lint format clean tools package package-with-models llama.cpp

demo: package-with-models
	nybble quantize $(DEMO_MODEL) build/demo.gguf --type q4_k_m || nybble quantize $(DEMO_SPARE) build/demo.gguf --type q4_k_m
	nybble run build/demo.gguf "$(DEMO_PROMPT)" --max-tokens 96

test: package-with-models llama.cpp
	cmake --preset dev -DNYBBLE_WERROR=$(if $(CI),ON,OFF)
	cmake --build build/dev --parallel $(JOBS)
	ctest --test-dir build/dev --parallel $(JOBS) --output-on-failure
	pytest

bench: package
	python bench/speed.py

lint: package-with-models
	clang-format --dry-run --Werror $(CPP_FILES)
	ruff format --check .
	ruff check .
	mypy
	cmake --preset lint -DPython_EXECUTABLE="$(VENV)/bin/python"
	printf '%s\n' $(filter-out examples/%,$(filter %.cpp,$(CPP_FILES))) | xargs -n 1 -P $(JOBS) clang-tidy --quiet -p build/lint
	clang-tidy --quiet examples/*.cpp -- -std=c++20 -Iinclude
	clang-tidy --quiet examples/*.c -- -std=c99 -Iinclude

format: tools
	clang-format -i $(CPP_FILES)
	ruff format .

clean:
	rm -rf build

tools:
	@test -x "$(VENV)/bin/pip" || $(PYTHON) -m venv "$(VENV)"
	@$(PIP) 'pip>=25.1'
	@$(PIP) --group build --group check

package: tools
	@echo "Building nybble into $(VENV)"
	@$(INSTALL) .

package-with-models: tools
	@echo "Building nybble into $(VENV), with torch and transformers (several GB the first time)"
	@$(INSTALL) '.[models]'

# A client for the tests, which skip without it. They compare conversions with this release's choices.
llama.cpp:
	@test -x "$(LLAMA)/bin/llama-quantize" || ! command -v micromamba >/dev/null || \
	  micromamba create --yes --quiet --prefix "$(LLAMA)" --channel conda-forge 'llama.cpp=9222=cpu*'
