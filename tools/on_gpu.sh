#!/usr/bin/env bash
# On a machine with a GPU: builds, tests, sanitizes and benchmarks, with no network.
#   tools/on_gpu.sh FOLDER [build] [calls] [bench] [ops] [fused] [rows] [compile] [sanitize] [inductor]
# It uses the python on PATH. Every stage runs if none is named, and each ends within 8 minutes.
set -uo pipefail
packages="torch setuptools ninja numpy scipy mpmath pytest hypothesis matplotlib"
[ $# -ge 1 ] || { sed -n '2,4s/^# //p' "$0" >&2; exit 2; }
mkdir -p "$1" && out=$(realpath "$1") && shift || exit 2
cd "$(dirname "$0")/.."
parts=$(mktemp -d) && trap 'rm -r "$parts"' EXIT
export out parts ELEMWISE_CUDA=1 ELEMWISE_EXAMPLES=${ELEMWISE_EXAMPLES:-150}

has_gpu() { python -c 'import torch; torch.zeros(1, device="cuda")'; }

# Runs a pytest command in a process for each core, since most of its time goes to NVRTC and to the
# oracle. Only the files that are named are collected: others need more packages.
shared_out() {
  local count=$(($(nproc) < 16 ? $(nproc) : 16))
  has_gpu && seq 0 $((count - 1)) | OMP_NUM_THREADS=1 xargs -P "$count" -I{} \
    bash -c '"$@" >>"$parts/$0" 2>&1' {} "$@" -q -m cuda -p no:cacheprovider --share {} "$count"
}

stage_build() {
  MAX_JOBS=$(nproc) python setup.py egg_info build_ext --inplace && python -m torch_elemwise
}
stage_calls() { shared_out python -m pytest tests/ops/test_cuda.py; }
stage_ops() { shared_out python -m pytest tests/ops --ignore tests/ops/test_cuda.py; }
stage_fused() { shared_out python -m pytest tests/fusion/test_{writes,fuse_values}.py; }
stage_rows() { shared_out python -m pytest tests/fusion/test_{cuda_rows,row_text}.py tests/formats; }
stage_compile() { shared_out python -m pytest tests/*/test_*_on_gpu.py; }
stage_bench() { has_gpu && python -m benchmarks --device cuda --out "$out" --compilers; }
stage_inductor() { has_gpu && python -m benchmarks --device cuda --out "$out"; }

stage_sanitize() {
  for tool in memcheck racecheck; do
    # Without the caching allocator, each tensor has bounds of its own.
    PYTORCH_NO_CUDA_MEMORY_CACHING=1 ELEMWISE_EXAMPLES=15 shared_out compute-sanitizer \
      --tool "$tool" --kernel-name kns=elemwise --error-exitcode 1 python -m pytest tests/ops \
      -k "any_layout or any_dtypes or (fused_programs and not every and not most) or (transposed_operand and 131)" || return
  done
}

[ $# -gt 0 ] || set -- build calls bench ops fused rows compile sanitize inductor
for stage in "$@"; do
  declare -F "stage_$stage" >/dev/null || { echo "unknown stage: $stage" >&2; exit 2; }
done
python -c 'import importlib.metadata as m, sys; [*map(m.version, sys.argv[1:])]' $packages || exit 2
export -f $(compgen -A function)
status=0
for stage in "$@"; do
  SECONDS=0
  # An interrupt lets pytest report what it has found so far.
  timeout --signal INT --kill-after 20 460 bash -c "stage_$stage" >"$parts/stage" 2>&1
  case $? in
    0) verdict=passed ;;
    124 | 137) verdict="RAN OUT OF TIME" status=1 ;;
    *) verdict=FAILED status=1 ;;
  esac
  { echo "==== $stage" && cat "$parts"/*; } >>"$out/log.txt"
  tail -qn 1 "$parts"/* && rm "$parts"/*
  echo "$stage $verdict in $SECONDS s" | tee -a "$out/summary.txt"
  [ "$stage" != build ] || [ $status = 0 ] || break
done
exit $status
