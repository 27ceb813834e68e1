#!/usr/bin/env bash
# Makes a CUDA toolkit for Linux from NVIDIA's packages on PyPI, with only what builds nybble. It needs no root.
# Usage: cuda_toolkit.sh FOLDER, and then put FOLDER/bin on PATH.
set -euo pipefail

# A wheel needs a driver at least as new as its toolkit, so this is the first release of CUDA 13.
python3 -m venv "$1/packages"
"$1/packages/bin/pip" install --quiet 'cuda-toolkit[cccl,crt,cudart,nvcc,nvvm]==13.0.2'

# nvcc and CMake look for these names, which the packages lack.
cd "$1"
mv packages/lib/*/site-packages/nvidia/cu13/* .
ln -s lib lib64
ln -s libcudart.so.13 lib/libcudart.so
