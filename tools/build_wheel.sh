#!/usr/bin/env bash
# Builds a manylinux wheel for PYTHON with the CUDA and OpenCL back ends, checks it, and moves it into dist/.
# The arguments go to `pip wheel`.
set -euo pipefail
most_bytes=40000000

[[ $(uname) == Linux ]] || { echo "This wheel is for Linux. Elsewhere, run: pip wheel --no-deps ." >&2; exit 1; }
command -v "${CUDACXX:-nvcc}" >/dev/null ||
  { echo "The wheel needs nvcc on PATH. tools/cuda_toolkit.sh FOLDER puts one into FOLDER/bin." >&2; exit 1; }

# Each Python has its own tools and build folder, which last, so that the next build compiles only what has changed.
abi=$("$PYTHON" -c 'import sysconfig; print(sysconfig.get_config_var("SOABI"))')
venv=$CACHE/wheel-$abi build=build/wheel-$abi
VENV=$venv tools/python_env.sh wheel
export PATH=$venv/bin:$PATH

staging=$(mktemp -d)
trap 'rm -r "$staging"' EXIT
# CANN's libraries are not ours to distribute, so Ascend is left out even where it is installed.
pip wheel --no-deps --no-build-isolation --wheel-dir "$staging/built" -C build-dir="$build" \
  -C cmake.define.NYBBLE_CUDA=ON -C cmake.define.NYBBLE_OPENCL=ON -C cmake.define.NYBBLE_ASCEND=OFF "$@" .
auditwheel repair --wheel-dir "$staging" "$staging"/built/*.whl
wheel=$(echo "$staging"/*.whl)

if [[ $wheel == *-abi3-* ]]; then
  abi3audit --strict "$wheel"
else
  echo "This wheel is for one version of Python. For the stable ABI, give PYTHON as CPython 3.12 or later."
fi
bytes=$(wc -c <"$wheel")
((bytes < most_bytes)) || { echo "The wheel has $bytes bytes; expected fewer than $most_bytes" >&2; exit 1; }
mkdir -p dist
mv "$wheel" dist
echo "dist/${wheel##*/}: $bytes bytes"
