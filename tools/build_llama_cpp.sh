#!/usr/bin/env bash
# Builds parts of the llama.cpp in FOLDER/source, unless they are there.
# Usage: build_llama_cpp.sh FOLDER tested    the programs that the plug-in's tests run, in FOLDER/tested/bin
#        build_llama_cpp.sh FOLDER native    llama-bench for this processor, in FOLDER/native/bin
#        build_llama_cpp.sh FOLDER quantize  llama-quantize, in the same place
#        build_llama_cpp.sh FOLDER ggml      ggml alone for this processor, in FOLDER/bin
set -euo pipefail
folder=$1

# The last target must be built last, so that its file shows that the others are there too.
case $2 in
  tested)
    # Only ggml is optimized, which builds much sooner. It is not native, since a cache may move to another machine.
    echo 'add_compile_options(-O2)' >"$folder/optimize.cmake"
    options=(-DGGML_NATIVE=OFF -DCMAKE_CXX_FLAGS_RELEASE=-DNDEBUG -DCMAKE_PROJECT_ggml_INCLUDE="$folder/optimize.cmake")
    build=$folder/tested targets=(llama-bench llama-perplexity llama-server) last_file=llama-server
    ;;
  native) options=(-DGGML_NATIVE=ON) build=$folder/native targets=(llama-bench) last_file=llama-bench ;;
  quantize) options=(-DGGML_NATIVE=ON) build=$folder/native targets=(llama-quantize) last_file=llama-quantize ;;
  ggml) options=(-DGGML_NATIVE=ON -DLLAMA_BUILD_COMMON=OFF) build=$folder targets=(ggml-cpu) last_file=libggml-cpu.so ;;
esac

test -e "$build/bin/$last_file" && exit
# With these two features off, llama.cpp's build downloads nothing.
cmake -S "$folder/source" -B "$build" -G Ninja -DCMAKE_BUILD_TYPE=Release -DLLAMA_OPENSSL=OFF \
  -DLLAMA_USE_PREBUILT_UI=OFF "${options[@]}"
for target in "${targets[@]}"; do
  cmake --build "$build" --parallel "$JOBS" --target "$target"
done
