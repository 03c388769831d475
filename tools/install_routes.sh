#!/usr/bin/env bash
# Installs the committed source in each supported way, each time into a new environment, and uses it
# from outside the checkout.
#   tools/install_routes.sh [wheel] [sdist] [isolated] [tests]
# With no arguments every route runs. TORCH lists the versions of torch ('2.11.* 2.16.*'), and
# PYTHON (python3) and CXX choose the interpreter and the compiler.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
[ $# -gt 0 ] || set -- wheel sdist isolated tests
for route in "$@"; do
  case $route in
    wheel | sdist | isolated | tests) ;;
    *) sed -n '2,6s/^# //p' "$0" >&2 && exit 2 ;;
  esac
done
read -ra versions <<<"${TORCH:-2.11.* 2.16.*}"
interpreter=$(command -v "${PYTHON:-python3}")

# All routes use the same paths, so that ccache, where it is installed, serves the later ones.
work=${TMPDIR:-/tmp}/elemwise-install-routes
mkdir "$work"
trap 'rm -rf "$work"' EXIT
source=$work/tmp/source
export TMPDIR=$work/tmp CCACHE_BASEDIR=$work/tmp CCACHE_NOHASHDIR=1
export PATH="$work/venv/bin:/usr/lib/ccache:$PATH"
export PIP_QUIET=2 PIP_COMPILE=0 PIP_DISABLE_PIP_VERSION_CHECK=1

new_environment() {
  rm -rf "$work/venv"
  "$interpreter" -m venv "$work/venv"
  hash -r
}

beside_torch() {
  new_environment
  pip install "torch==$version" "setuptools>=77" ninja numpy
}

torch_version() { python -c 'from importlib.metadata import version; print(version("torch"))'; }

# Prints the first block of code in that language from one of the guides.
first_block() {
  awk -v language="$1" 'inside && /^```/ { exit } inside; $0 == "```" language { inside = 1 }' \
    "guides/$2"
}

# Runs a command with nothing on the path but the environment's own programs.
without_compiler() { env PATH="$work/venv/bin" "$@"; }

check_installation() {
  unset CC CXX # which would also choose Inductor's compiler
  first_block python own-function.md >example.py
  grep -q torch_elemwise example.py
  without_compiler python example.py
  without_compiler python -m torch_elemwise
  ls venv/lib/*/site-packages/torch_elemwise/{py.typed,__init__.pyi} >/dev/null
  [[ $(torch_version) == "$(cut -d. -f1,2 <<<"$version")".* ]]
  PIP_QUIET=0 pip check
}

# The wheel is built beside one torch, and installed where there is none.
route_wheel() {
  VENV=$work/venv TORCH=$version PYTHON=$interpreter "$source/run" wheel
  mv "$source/dist" .
  rm -rf "$source"
  if "$interpreter" -m zipfile --list dist/*.whl | grep -F .libs/lib; then
    echo "The wheel holds libraries that are not its own." >&2 && return 1
  fi
  new_environment
  without_compiler pip install "$(echo dist/*manylinux*.whl)[demo]"
  check_installation
  without_compiler python examples/accelerate_demo.py --tokens 16 --rounds 1
  first_block sh serving.md >serve.sh
  grep -q libelemwise serve.sh
  bash -e serve.sh
}

route_sdist() {
  beside_torch
  pip install build
  python -m build --no-isolation --sdist --outdir dist "$source" >build.log
  rm -rf "$source"
  pip install --no-build-isolation --no-cache-dir dist/*.tar.gz
  check_installation
}

# pip gets a torch for the build, and then one that fits the result.
route_isolated() {
  new_environment
  echo "torch==$version" >constraints.txt
  PIP_CONSTRAINT=$work/constraints.txt PIP_BUILD_CONSTRAINT=$work/constraints.txt \
    pip install "git+file://$source"
  check_installation
}

route_tests() {
  beside_torch
  before=$(torch_version)
  pip install --no-build-isolation "torch_elemwise[test] @ git+file://localhost$source"
  [ "$(torch_version)" = "$before" ]
  check_installation
  cd "$source"
  rm -r torch_elemwise # so that the tests import the installed package
  OMP_WAIT_POLICY=passive python -m pytest -q -n auto --dist loadfile -m "not native"
}

failed=0
for version in "${versions[@]}"; do
  for route in "$@"; do
    rm -rf "${work:?}"/*
    git clone -q "$root" "$source"
    cp -r "$source"/{docs/guides,examples} "$work"
    # Not in a condition, where errexit would be ignored.
    set +e
    (
      set -e
      cd "$work"
      "route_$route"
    )
    status=$?
    set -e
    if [ $status = 0 ]; then outcome=passed; else outcome=FAILED failed=1; fi
    echo "== $route on torch $version $outcome"
  done
done
exit $failed
