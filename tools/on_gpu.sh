#!/usr/bin/env bash
# On a machine with a GPU: builds from clean, tests, sanitizes and benchmarks, with no network.
#   tools/on_gpu.sh FOLDER [build] [test] [sanitize] [bench]
# It uses the python on PATH, and what docs/cuda.md lists. Every stage runs if none is named.
set -uo pipefail
[ $# -ge 1 ] || { sed -n '2,4s/^# //p' "$0" >&2; exit 2; }
mkdir -p "$1" && out=$(realpath "$1") && shift || exit 2
cd "$(dirname "$0")/.."
export ELEMWISE_CUDA=1 ELEMWISE_EXAMPLES=${ELEMWISE_EXAMPLES:-150}

has_gpu() { python -c 'import torch; torch.zeros(1, device="cuda")'; }

stage_build() {
  rm -rf build/torch-* torch_elemwise/*.so
  MAX_JOBS=$(nproc) python setup.py egg_info build_ext --inplace && python -m torch_elemwise
}

stage_test() { has_gpu && python -m pytest -q -m "cuda" --junitxml="$out/tests.xml"; }

stage_sanitize() {
  has_gpu || return
  for tool in memcheck racecheck; do
    # Without the caching allocator, each tensor has bounds of its own.
    PYTORCH_NO_CUDA_MEMORY_CACHING=1 ELEMWISE_EXAMPLES=15 compute-sanitizer --tool "$tool" \
      --kernel-name kns=elemwise --error-exitcode 1 \
      python -m pytest -q -m cuda -k "any_layout or any_dtypes or (fused_programs and not every and not most) or (transposed_operand and 131)" || return
  done
}

stage_bench() { has_gpu && python -m benchmarks --device cuda --out "$out"; }

[ $# -gt 0 ] || set -- build test sanitize bench
status=0
for stage in "$@"; do
  declare -F "stage_$stage" >/dev/null || { echo "unknown stage: $stage" >&2; exit 2; }
  SECONDS=0
  if "stage_$stage" >"$out/$stage.log" 2>&1; then verdict=passed; else verdict=FAILED status=1; fi
  echo "$stage $verdict in $SECONDS s" | tee -a "$out/summary.txt"
  tail -n 5 "$out/$stage.log"
  [ "$stage $verdict" != "build FAILED" ] || break
done
exit $status
