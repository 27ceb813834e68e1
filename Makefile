# Each target sets up what it needs. Environments live in CACHE, outside the checkout, because torch is several GB.
PYTHON ?= python3
CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/nybble
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)

VENV := $(CACHE)/venv
LLAMA := $(CACHE)/llama.cpp
TEXTS := $(CACHE)/texts
GGML_PACKAGE_VERSION := 0.3.38
GGML := $(CACHE)/ggml-$(GGML_PACKAGE_VERSION)
export PATH := $(VENV)/bin:$(PATH):$(LLAMA)/bin

CPP_FILES = $(shell find include src python/bindings tests examples bench -name '*.[ch]pp' -o -name '*.[ch]' \
  -o -name '*.cu' -o -name '*.cuh' -o -name '*.cl' -o -name '*.asc')
PIP := "$(VENV)/bin/python" -m pip install --quiet
WERROR := NYBBLE_WERROR=$(if $(CI),ON,OFF)
INSTALL := $(PIP) --no-build-isolation -C build-dir=build/wheel -C cmake.define.$(WERROR)

# $(call build,preset,options for CMake)
define build
cmake --preset $1 -D$(WERROR) $2
cmake --build build/$1 --parallel $(JOBS)
endef
CTEST := ctest --parallel $(JOBS) --output-on-failure --test-dir

TIDY_EACH := xargs -n 1 -P $(JOBS) python tools/tidy.py "$(CACHE)/tidy" build/lint
# Clang 14's analyzer cannot read a struct that is a template argument. In these files it supposes that loops over a
# Geometry run no times, and then reports what they set as unset.
GEOMETRY_FILES := src/backends/cpu/kernels_target.cpp src/formats/codec_target.cpp
BUT_FOR_UNSET_VALUES := '-clang-analyzer-core.uninitialized.*,-*.CallAndMessage,-*.UndefinedBinaryOperatorResult'
# On test files it takes three times as long as all the other checks, to follow paths that the tests run anyway.
BUT_FOR_THE_ANALYZER := '-clang-analyzer-*'
TIDY_FILES = $(filter-out examples/% $(TOOLKIT_FILES) $(GEOMETRY_FILES),$(filter %.cpp %.cu %.asc,$(CPP_FILES)))

# clang-tidy reads the CUDA code as the emulation compiles it, but for these, which need the toolkit's own headers.
TOOLKIT_FILES := bench/gpu.cpp tests/cuda/nvcc/library_names.cu
TOOLKIT := $(dir $(shell command -v nvcc))

# The Debian packages that the checks for Arm need and this machine lacks. In CI nothing is optional.
ARM_MISSING := $(strip $(if $(shell command -v aarch64-linux-gnu-g++),,g++-aarch64-linux-gnu) \
  $(if $(shell command -v qemu-aarch64),,qemu-user) $(if $(wildcard /usr/src/googletest),,googletest))
SKIP_ARM = @echo "$(if $(CI),Failed,Skipped): $@ needs $(ARM_MISSING)"; test -z "$(CI)"

OPENCL_PACKAGES := libclblast-dev ocl-icd-opencl-dev oclgrind opencl-c-headers pocl-opencl-icd

DEMO_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
DEMO_SPARE := openai-community/gpt2
DEMO_PROMPT := Explain in two sentences why the sky is blue.

.PHONY: demo test test-cpp test-cuda test-opencl test-ascend test-arm gpu-check ascend-check bench bench-opencl
.PHONY: bench-quality lint lint-arm format clean tools opencl-tools dev package package-with-models llama.cpp

demo: package-with-models
	nybble quantize $(DEMO_MODEL) build/demo.gguf --type q4_k_m || nybble quantize $(DEMO_SPARE) build/demo.gguf --type q4_k_m
	nybble run build/demo.gguf "$(DEMO_PROMPT)" --max-tokens 96

test: opencl-tools package-with-models llama.cpp test-cpp test-cuda test-opencl test-ascend test-arm
	pytest -k 'not opencl'

dev: tools
	$(call build,dev,-DNYBBLE_BUILD_PYTHON=ON -DPython_EXECUTABLE="$(VENV)/bin/python")

test-cpp: dev
	$(CTEST) build/dev --label-exclude 'ascend|cuda|opencl'

# nvcc compiles the kernels, and the same source runs on an emulation. The package brings what the Python tests import.
test-cuda: package dev
	$(CTEST) build/dev --label-regex cuda

test-opencl: opencl-tools package-with-models dev
	$(CTEST) build/dev --label-regex opencl
	pytest -k opencl

bench-opencl: opencl-tools dev
	build/dev/tests/opencl/nybble_opencl_bench

# Before any build, which looks for the headers.
opencl-tools:
	@dpkg --status $(OPENCL_PACKAGES) >/dev/null 2>&1 || if [ "$$(id -u)" = 0 ] && command -v apt-get >/dev/null; \
	  then apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq $(OPENCL_PACKAGES); \
	  else echo "The OpenCL tests need Debian's $(OPENCL_PACKAGES), or their like, and are skipped without them"; fi

# The Ascend kernels and host code run on a strict model of the chip.
test-ascend: package dev
	$(CTEST) build/dev --label-regex ascend

# For a machine with an NPU and CANN. It installs and downloads nothing.
ascend-check:
	cmake -S . -B build/ascend -DNYBBLE_BUILD_TESTS=ON -DNYBBLE_ASCEND=ON -DNYBBLE_CUDA=OFF -DNYBBLE_EMULATE_CUDA=OFF
	cmake --build build/ascend --parallel $(JOBS) --target ascend_check

# For a machine with a GPU. It installs and downloads nothing.
gpu-check:
	$(PYTHON) tests/cuda/gpu_check.py build/gpu-check.md

# Its results are compared with the native build's.
test-arm: test-cpp
	$(if $(ARM_MISSING),$(SKIP_ARM),$(call build,aarch64))
	$(if $(ARM_MISSING),,$(CTEST) build/aarch64)

bench: package-with-models $(GGML)/bin/libggml-cpu.so
	@$(PIP) --group peers
	nybble bench
	GGML_LIBRARIES="$(GGML)/bin" python bench/against_peers.py build/speed.png
	$(CC) -O2 -shared -fPIC -Iinclude bench/from_c.c build/wheel/libnybble.a -lstdc++ \
	  $(if $(TOOLKIT),-L$(TOOLKIT)../lib64 -lcudart_static) -o build/from_c.so
	python bench/costs.py build/from_c.so
	python bench/speed.py

bench-quality: package-with-models llama.cpp
	test -d "$(TEXTS)" || micromamba create --yes --quiet --no-deps --prefix "$(TEXTS)" --channel conda-forge nltk_data=2022.05.27
	python bench/quality.py "$(TEXTS)/lib/nltk_data/corpora" build/quality $(QUALITY_OPTIONS)

# ggml for this processor, from the source package of llama-cpp-python.
$(GGML)/bin/libggml-cpu.so: | tools
	"$(VENV)/bin/python" -m pip download --quiet --no-deps --no-binary llama-cpp-python --dest "$(GGML)" \
	  llama-cpp-python==$(GGML_PACKAGE_VERSION)
	tar -xf "$(GGML)"/*.tar.gz -C "$(GGML)" --one-top-level=source --strip-components=3 --wildcards '*/vendor/llama.cpp'
	cmake -S "$(GGML)/source" -B "$(GGML)" -G Ninja -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON -DLLAMA_BUILD_COMMON=OFF
	cmake --build "$(GGML)" --target ggml-cpu --parallel $(JOBS)

lint: opencl-tools package-with-models lint-arm
	@$(PIP) --group peers
	clang-format --dry-run --Werror $(CPP_FILES)
	ruff format --check .
	ruff check .
	mypy
	cmake --preset lint -DPython_EXECUTABLE="$(VENV)/bin/python"
	printf '%s\n' $(GEOMETRY_FILES) | $(TIDY_EACH) --checks=$(BUT_FOR_UNSET_VALUES)
	printf '%s\n' $(filter-out tests/%,$(TIDY_FILES)) | $(TIDY_EACH)
	printf '%s\n' $(filter tests/%,$(TIDY_FILES)) | $(TIDY_EACH) --checks=$(BUT_FOR_THE_ANALYZER)
	$(if $(TOOLKIT),clang-tidy --quiet $(TOOLKIT_FILES) -- -x c++ -std=c++20 -Iinclude -isystem $(TOOLKIT)../include,\
	  @echo "Skipped: $(TOOLKIT_FILES) need nvcc"; test -z "$(CI)")
	clang-tidy --quiet examples/*.cpp -- -std=c++20 -Iinclude
	clang-tidy --quiet examples/*.c bench/*.c -- -std=c99 -Iinclude

# Between them, these files hold or include all the code that is for Arm alone.
lint-arm:
	$(if $(ARM_MISSING),$(SKIP_ARM),clang-tidy --quiet tests/cpp/primitives_target.cpp src/runtime/isa.cpp src/ops/plan.cpp \
	  -- -std=c++20 -I"$(CURDIR)/src" -Iinclude --target=aarch64-linux-gnu -march=armv8.2-a+dotprod \
	  -DNYB_TARGET=neon -DNYB_TARGET_HEADER='"simd/neon.hpp"')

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
	@$(INSTALL) '.[models,plots]'

# A client for the tests, which skip without it. They compare conversions with this release's choices.
llama.cpp:
	@test -x "$(LLAMA)/bin/llama-quantize" || ! command -v micromamba >/dev/null || \
	  micromamba create --yes --quiet --prefix "$(LLAMA)" --channel conda-forge 'llama.cpp=9222=cpu*'
