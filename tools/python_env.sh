#!/usr/bin/env bash
# Fills the Python environment VENV, and makes it if need be. It does not install nybble itself.
# Usage: python_env.sh GROUP...     adds dependency groups of pyproject.toml
#        python_env.sh .[EXTRAS]    adds nybble's dependencies with those extras, once the group `build` is there
# Options for pip may follow the extras.
set -euo pipefail
python=$VENV/bin/python
pip_install() { "$python" -m pip install --quiet "$@"; }

if [[ ! -x $VENV/bin/pip ]]; then
  "$PYTHON" -c 'import sys; sys.exit(sys.version_info < (3, 10))' ||
    { echo "nybble needs Python 3.10 or later. Name one, as in: make PYTHON=python3.12" >&2; exit 1; }
  "$PYTHON" -m venv "$VENV"
fi

if [[ $1 != .* ]]; then
  pip_install 'pip>=26.3' # for --group and --only-deps
  pip_install "${@/#/--group=}"
  exit
fi

packages=$(echo "$VENV"/lib/*/site-packages)
if [[ ! -d $packages/torch ]]; then
  echo "Installing torch into $VENV (several GB on Linux)"
  [[ $* != *--no-compile* ]] || touch "$VENV/uncompiled"
fi
pip_install --no-build-isolation --only-deps "$@"

# The demo skips the bytecode of thousands of modules that it never imports. The tests need it: they start Python many
# times, and may be forbidden to write any. Like pip, this passes over the few files that do not compile.
if [[ -e $VENV/uncompiled && $* != *--no-compile* ]]; then
  "$python" -W ignore -m compileall -qq -j "$JOBS" "$packages" || true
  rm "$VENV/uncompiled"
fi
