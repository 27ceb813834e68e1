#!/usr/bin/env bash
# Runs every linter, the quick ones first. Usage: lint.sh LLAMA_CPP_SOURCE
set -euo pipefail

tools/native_files.sh | xargs clang-format --dry-run --Werror
ruff format --check .
ruff check .
tools/if_installed.sh lint-workflows actionlint -- actionlint .github/workflows/*.yml
mypy
for system in darwin win32; do
  mypy --config-file tools/mypy_other_systems.ini --platform $system --cache-dir .mypy_cache/$system
done
tools/tidy_all.sh "$1"
