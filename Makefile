# Each target sets up what it needs, with the scripts in tools/. docs/contributing.md says what the targets do.
# Environments live in CACHE, outside the checkout, because torch is several GB.
export PYTHON ?= python3
export CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/nybble
export JOBS ?= $(shell getconf _NPROCESSORS_ONLN)

export VENV := $(CACHE)/venv
export STABLE_ABI_PYTHON := $(CACHE)/python3.12/bin/python
ACTIONLINT := $(CACHE)/actionlint
QUANTIZERS := $(CACHE)/quantizers
LLAMA_RELEASE := $(CACHE)/llama.cpp
GGML_PACKAGE_VERSION := 0.3.38
GGML := $(CACHE)/ggml-$(GGML_PACKAGE_VERSION)
LLAMA_PLUGIN ?= build/llama-plugin
export PATH := $(VENV)/bin:$(PATH):$(LLAMA_RELEASE)/bin:$(ACTIONLINT)/bin
MAKEFLAGS += --no-print-directory

PIP := "$(VENV)/bin/python" -m pip install --quiet
WERROR := NYBBLE_WERROR=$(if $(CI),ON,OFF)
WITH_PYTHON := -DNYBBLE_BUILD_PYTHON=ON -DPython_EXECUTABLE="$(VENV)/bin/python"
REPORTS := $(CURDIR)/build/reports

# $(call build,preset,options for CMake,options for the build)
build = cmake --preset $1 -D$(WERROR) $2 && cmake --build build/$1 --parallel $(JOBS) $3
# $(call ctest,preset,name of the report). The summary looks for skipped checks in the output, so all of it is kept.
ctest = ctest --test-dir build/$1 --parallel $(JOBS) --output-on-failure --no-tests=error \
  --test-output-size-passed 10000000 --output-junit "$(REPORTS)/$2.xml"
# $(call pytest,name of the report). It imports the package that the preset dev has built.
pytest = PYTHONPATH="$(CURDIR)/build/dev/python" pytest --quiet -rfE --numprocesses $(JOBS) --maxprocesses 8 \
  --junitxml "$(REPORTS)/$1.xml" $(PYTEST_OPTIONS)
# $(call summarized,targets) makes them all even if one fails, and then prints the summary.
summarized = $(MAKE) --keep-going $1; status=$$?; python tools/summary.py "$(REPORTS)" && exit $$status
# $(call from_conda_forge,folder,program,package) installs a package that tests can do without, if micromamba is there.
from_conda_forge = test -x "$1/bin/$2" || ! command -v micromamba >/dev/null || \
  micromamba create --yes --quiet --prefix "$1" --channel conda-forge '$3'

# No target is a file.
.PHONY: $(shell grep -oE '^[a-z][a-z.-]*( [a-z-]+)*:' Makefile | tr -d :)

DEMO_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
DEMO_SPARE := openai-community/gpt2
DEMO_PROMPT := Explain in two sentences why the sky is blue.
DEMO_NYBBLE := PYTHONPATH=build/demo/package "$(VENV)/bin/python" -m nybble

# torch installs while the library builds. --force is needed because the last run may have written the other model.
demo:
	@$(MAKE) --jobs 2 demo-build demo-packages
	$(DEMO_NYBBLE) quantize $(DEMO_MODEL) build/demo.gguf --type q4_k_m --force || \
	  $(DEMO_NYBBLE) quantize $(DEMO_SPARE) build/demo.gguf --type q4_k_m --force
	$(DEMO_NYBBLE) run build/demo.gguf "$(DEMO_PROMPT)" --max-tokens 96

# This build has no devices, and only the kernels of this processor and this model. So it is never installed.
demo-build: build-tools
	cmake -S . -B build/demo -G Ninja --log-level=WARNING -D$(WERROR) $(WITH_PYTHON) -DNYBBLE_KERNELS=native \
	  -DNYBBLE_CUDA=OFF -DNYBBLE_OPENCL=OFF -DNYBBLE_ASCEND=OFF \
	  -DCMAKE_PROJECT_nybble_INCLUDE="$(CURDIR)/tools/demo.cmake" && cmake --build build/demo --parallel $(JOBS)

demo-packages: build-tools
	@tools/python_env.sh '.[models]' --no-compile

wheel:
	@tools/build_wheel.sh -C cmake.define.$(WERROR)

# This target is for users, so it needs only CMake and a compiler.
llama-plugin:
	@test -n "$(LLAMA_CPP)" || { echo "Name llama.cpp's source folder: make $@ LLAMA_CPP=FOLDER"; exit 1; }
	cmake -S . -B "$(LLAMA_PLUGIN)" -D$(WERROR) -DNYBBLE_CUDA=OFF -DNYBBLE_OPENCL=OFF -DNYBBLE_ASCEND=OFF \
	  -DNYBBLE_LLAMA_CPP="$(LLAMA_CPP:~/%=$(HOME)/%)" -DNYBBLE_LLAMA_CPP_COMMIT="$(LLAMA_CPP_COMMIT)"
	cmake --build "$(LLAMA_PLUGIN)" --parallel $(JOBS)

## Tests

# These CTest tests run under qemu or Oclgrind, need programs of their own, or are the largest of their kind.
SLOW_CTESTS := '^(kernels|digest)_on_|oclgrind|^opencl_in_|^catches_|^on_a_gpu|^library_names|^instruction_|_tilings$$|_(large|python_table)$$'

# torch downloads while the library builds.
test:
	@rm -rf "$(REPORTS)"
	@$(MAKE) --jobs 2 quick-build clients llama.cpp
	@$(call summarized,quick-ctest quick-pytest)
	@echo "\`make test-all\` adds the slow tests, Arm, Windows, macOS, the sanitizers and the installations."

SLOW_PARTS := slow-ctest slow-pytest test-install test-windows test-sanitizers test-arm test-macos

test-all: opencl-tools test
	@$(call summarized,$(SLOW_PARTS))

list-slow-parts:
	@echo $(SLOW_PARTS)

quick-ctest:
	$(call ctest,dev,ctest) --exclude-regex $(SLOW_CTESTS)

quick-pytest:
	$(call pytest,pytest) --dist worksteal -m 'not slow' $(TESTS)

slow-ctest: dev
	$(call ctest,dev,ctest-slow) --tests-regex $(SLOW_CTESTS)

# The tests of one file share converted models, so one process takes a whole file.
slow-pytest: dev clients quantizers llama.cpp tested-plugin
	$(call pytest,pytest-slow) --dist loadfile -m slow

test-python: quick-build clients llama.cpp
	@$(MAKE) quick-pytest

test-cpp: dev
	$(call ctest,dev,$@) --label-exclude 'ascend|cuda|opencl'

test-cuda test-ascend: test-%: dev models
	$(call ctest,dev,$@) --label-regex $*

test-opencl: opencl-tools dev models
	$(call ctest,dev,$@) --label-regex opencl
	$(call pytest,$@-python) -k opencl

test-llama-plugin: dev models llama.cpp tested-plugin
	$(call pytest,$@) --dist loadfile -k llama_plugin

test-install: dev models stable-abi-python
	$(call pytest,install) --dist loadfile tests/install

# The results on Arm are compared with those of the native build.
test-arm: dev
	@tools/if_installed.sh $@ aarch64-linux-gnu-g++ qemu-aarch64 /usr/src/googletest -- $(MAKE) on-arm

on-arm:
	$(call build,aarch64)
	$(call ctest,aarch64,arm)

test-windows: dev zig
	@tools/if_installed.sh $@ wine /usr/src/googletest -- $(MAKE) on-windows

# The second build is the DLL, which a program that MSVC builds would use.
on-windows: export WINEPREFIX := $(CACHE)/wine
on-windows: export WINEDEBUG := -all
on-windows: export LC_ALL := C.UTF-8
on-windows:
	$(call build,windows)
	wine wineboot --init
	$(call ctest,windows,windows)
	cmake --preset windows -B build/windows-dll -D$(WERROR) -DBUILD_SHARED_LIBS=ON
	cmake --build build/windows-dll --parallel $(JOBS) --target nybble_layer
	WINEPATH="$(CURDIR)/build/windows-dll" $(call ctest,windows-dll,windows-dll) --tests-regex c_example

test-macos: zig
	@tools/if_installed.sh $@ llvm-nm llvm-objdump /usr/src/googletest -- $(MAKE) for-macos

# Nothing here can run these programs, so the tests only read them.
for-macos:
	$(call build,macos,,--target nybble_digest nybble_layer)
	$(call ctest,macos,macos) --tests-regex '^(symbols|linked)_'

test-sanitizers: opencl-tools tools
	@tools/if_installed.sh $@ clang++ -- $(MAKE) --keep-going under-asan under-tsan

# This leaves out the tests that run under qemu or look at symbols, which the sanitizers add to. PoCL's compiler leaks.
under-asan:
	$(call build,asan)
	$(call ctest,asan,asan) --tests-regex '^(library|kernels_[^_]*(_large)?|kernels_emulated_amx|fuzz_.*|ascend_.*)$$'
	ASAN_OPTIONS=detect_leaks=0 $(call ctest,asan,asan-opencl) --tests-regex '^opencl(_faults|_images|_interop)?$$'

under-tsan:
	$(call build,tsan,,--target nybble_tests)
	$(call ctest,tsan,tsan) --tests-regex '^threads_'

# These two are for a machine with a GPU, or with an NPU and CANN. They install and download nothing.
gpu-check:
	$(PYTHON) tests/cuda/gpu_check.py build/gpu-check.md

ascend-check:
	cmake -S . -B build/ascend -DNYBBLE_BUILD_TESTS=ON -DNYBBLE_ASCEND=ON -DNYBBLE_CUDA=OFF -DNYBBLE_EMULATE_CUDA=OFF
	cmake --build build/ascend --parallel $(JOBS) --target ascend_check

## Fuzzing. Each target keeps the inputs that it finds in build/fuzz, and one that fails beside them.

READER_FUZZERS := calibration importance settings tokenizer weights
FUZZERS := gguf mnn shapes $(READER_FUZZERS)
FUZZ_SECONDS ?= 600
FUZZ_OPTIONS = -max_total_time=$(FUZZ_SECONDS) -timeout=20 -print_final_stats=1 -artifact_prefix=build/fuzz/$*- \
  build/fuzz/$*
ATHERIS := $(CACHE)/atheris

fuzz: $(FUZZERS:%=fuzz-%)

fuzz-gguf fuzz-mnn fuzz-shapes: fuzz-%: tools
	$(call build,asan,,--target nybble_fuzz_seeds nybble_fuzz_$*)
	build/asan/tests/fuzz/nybble_fuzz_seeds build/fuzz
	build/asan/tests/fuzz/nybble_fuzz_$* $(FUZZ_OPTIONS)

# These readers are in Python. Atheris brings libFuzzer, and the sanitizers' runtime for the extension.
# libFuzzer looks for a mutator as it is loaded, so that is preloaded with it.
$(READER_FUZZERS:%=fuzz-%): fuzz-%: models
	test -d "$(ATHERIS)" || $(PIP) --target "$(ATHERIS)" atheris
	$(call build,asan,$(WITH_PYTHON),--target _core)
	mkdir -p build/fuzz/$*
	LD_PRELOAD="$(ATHERIS)/asan_with_fuzzer.so:$$(echo "$(ATHERIS)"/atheris/custom_mutator.*.so)" \
	  ASAN_OPTIONS=detect_leaks=0 PYTHONPATH="build/asan/package:$(ATHERIS):tests/fuzz:tests/python/support" \
	  python -m readers $* $(FUZZ_OPTIONS)

## Benchmarks

TOOLKIT := $(dir $(shell command -v nvcc))
TEXTS := $(CACHE)/texts
TORCHAO := $(CACHE)/torchao

bench: package peers llama-source
	@tools/build_llama_cpp.sh "$(GGML)" ggml
	nybble bench
	GGML_LIBRARIES="$(GGML)/bin" python bench/against_peers.py build/speed.png
	$(CC) -O2 -shared -fPIC -Iinclude bench/from_c.c build/wheel/libnybble.a -lstdc++ \
	  $(if $(TOOLKIT),-L$(TOOLKIT)../lib64 -lcudart_static) -o build/from_c.so
	python bench/costs.py build/from_c.so
	python bench/layers.py
	python bench/speed.py

bench-opencl: opencl-tools dev
	build/dev/tests/opencl/nybble_opencl_bench

bench-quality: package llama.cpp texts
	python bench/quality.py "$(TEXTS)/lib/nltk_data/corpora" build/quality $(QUALITY_OPTIONS)

bench-calibration: package texts
	python bench/calibrating.py "$(TEXTS)/lib/nltk_data/corpora" build/calibration $(CALIBRATION_OPTIONS)

# torchao stays out of the environment, where transformers would import it in every test.
bench-pytorch: package
	test -d "$(TORCHAO)" || $(PIP) --no-deps --target "$(TORCHAO)" torchao
	PYTHONPATH="$(TORCHAO)" python bench/pytorch_models.py
	nybble quantize $(DEMO_MODEL) build/demo.gguf --type q4_k_m --force
	python bench/generation.py build/demo.gguf

bench-diffusion: package clients
	python bench/diffusion.py $(DIFFUSION_OPTIONS)

bench-checkpoints: package quantizers
	"$(QUANTIZERS)/bin/python" bench/checkpoints.py build/checkpoints

bench-conversion: package llama-source
	@tools/build_llama_cpp.sh "$(GGML)" quantize
	python bench/converting.py "$(GGML)/native/bin/llama-quantize" $(CONVERSION_OPTIONS)

bench-llama-plugin: package plugin
	@tools/build_llama_cpp.sh "$(GGML)" native
	python bench/llama_cpp.py "$(GGML)/native/bin" build/tested-plugin/libggml-nybble.so "$(CACHE)/timed-models" \
	  $(LLAMA_BENCH_OPTIONS)

bench-llama-in-place: package plugin
	@tools/build_llama_cpp.sh "$(GGML)" native
	GGML_LIBRARIES="$(GGML)/native/bin" python bench/llama_cpp_in_place.py build/tested-plugin/libggml-nybble.so

## Linting

lint: lint-tools
	tools/lint.sh "$(GGML)/source"

lint-tools: opencl-tools peers llama-source zig
	@$(call from_conda_forge,$(ACTIONLINT),actionlint,actionlint)

format: tools
	tools/native_files.sh | xargs clang-format -i
	ruff format .

clean:
	rm -rf build

## What the targets above need

dev: tools
	$(call build,dev,$(WITH_PYTHON))

quick-build: tools
	$(call build,dev,$(WITH_PYTHON),--target nybble_quick)

# The benchmarks use nybble as pip installs it.
package: models
	@echo "Building nybble into $(VENV)"
	@$(PIP) --no-build-isolation -C build-dir=build/wheel -C cmake.define.$(WERROR) .

build-tools:
	@tools/python_env.sh build

tools:
	@tools/python_env.sh build check

models: tools
	@tools/python_env.sh '.[models,plots]'

zig: tools
	@tools/python_env.sh $@

# These groups come after the models, so that they find torch already installed.
clients peers: models
	@tools/python_env.sh $@

# transformers would import these in every test, so they have an environment of their own, which sees the main one.
SITE_PACKAGES := -c 'import site; print(site.getsitepackages()[0])'
quantizers: clients
	@test -d "$(QUANTIZERS)" || "$(VENV)/bin/python" -m venv --without-pip "$(QUANTIZERS)"
	@"$(VENV)/bin/python" $(SITE_PACKAGES) > "$$("$(QUANTIZERS)/bin/python" $(SITE_PACKAGES))/nybble.pth"
	@"$(QUANTIZERS)/bin/python" -m pip install --quiet --group quantizers

# These must be installed before a build, which looks for the headers.
opencl-tools:
	@tools/debian_packages.sh libclblast-dev ocl-icd-opencl-dev oclgrind opencl-c-headers pocl-opencl-icd

# The tests compare conversions with the choices of this prebuilt release, and are skipped without it.
llama.cpp:
	@$(call from_conda_forge,$(LLAMA_RELEASE),llama-quantize,llama.cpp=9222=cpu*)

# The tests build the wheel with this Python if their own is too old for the stable ABI.
stable-abi-python: tools
	@"$(VENV)/bin/python" -c 'import sys; sys.exit(sys.version_info < (3, 12))' || \
	  $(call from_conda_forge,$(CACHE)/python3.12,python,python=3.12)

texts:
	@test -d "$(TEXTS)" || \
	  micromamba create --yes --quiet --no-deps --prefix "$(TEXTS)" --channel conda-forge nltk_data=2022.05.27

llama-source: tools
	@tools/fetch_llama_cpp.sh "$(GGML)" $(GGML_PACKAGE_VERSION)

# This copy of the plug-in is kept apart from the user's own. The tests find its llama.cpp through the link.
plugin: llama-source
	CMAKE_GENERATOR=Ninja $(MAKE) llama-plugin LLAMA_CPP="$(GGML)/source" LLAMA_PLUGIN=build/tested-plugin
	ln -sfn "$(GGML)" build/tested-plugin/host

tested-plugin: plugin
	@tools/build_llama_cpp.sh "$(GGML)" tested
