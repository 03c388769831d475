#!/usr/bin/env bash
# Builds a manylinux wheel in dist/ against the installed torch. ./run wheel installs what it needs.
set -euo pipefail
cd "$(dirname "$0")/.."
# The objects of an earlier build are used again, but its copies of deleted modules must not be.
rm -rf build/wheel build/torch-*/lib.*
mkdir -p build/wheel
python -m build --no-isolation --wheel --outdir build/wheel >build/wheel/log ||
  { cat build/wheel/log >&2 && exit 1; }
# Importing torch loads these. A second copy of them would have its own dispatcher and allocator.
auditwheel repair --exclude 'libtorch*' --exclude 'libc10*' --exclude 'libcudart*' \
  --wheel-dir dist build/wheel/*.whl
