# shellcheck shell=bash
# Sourced by the other scripts. Each function does only what is missing, and reports on stderr.

root=$(dirname "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")")
venv=$root/.venv
build=$root/.build
libraries=(libeigen3-dev libhwy-dev nlohmann-json3-dev)
build_packages=(g++ cmake ninja-build python3-dev python3-venv "${libraries[@]}")

announce() {
  echo "setup: $*" >&2
}

# Without apt, the build itself names whatever it lacks.
install_system_packages() {
  command -v apt-get >/dev/null || return 0
  local installed package missing=() as_root=()
  installed=$(dpkg-query --show --showformat '${db:Status-Status} ${Package}\n' "$@" 2>/dev/null) || true
  for package; do
    grep --quiet --line-regexp --fixed-strings "installed $package" <<<"$installed" || missing+=("$package")
  done
  ((${#missing[@]})) || return 0

  if ((EUID != 0)); then
    if ! command -v sudo >/dev/null; then
      announce "there is no sudo; as root, run: apt-get update && apt-get install ${missing[*]}"
      exit 1
    fi
    as_root=(sudo)
  fi
  announce "installing with apt-get: ${missing[*]}"
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -qq --yes --no-install-recommends "${missing[@]}"
}

# once STAMP COMMAND...: runs the command unless it has succeeded for this place and pyproject.toml.
once() {
  local stamp=$1 state
  shift
  state="$root $(cksum <"$root/pyproject.toml")"
  [[ -f $stamp && $(<"$stamp") == "$state" ]] && return 0
  "$@"
  echo "$state" >"$stamp"
}

make_venv() {
  announce "making $venv"
  python3 -m venv "$venv"
}

# The package is linked rather than copied, and its extension is left to the build below, which the
# C++ tests share.
install_python_packages() {
  local extras=${1:+[$1]}
  announce "installing the Python packages of narrowgauge$extras"
  "$venv/bin/python" -m pip install --quiet --disable-pip-version-check --no-compile \
    --config-settings wheel.cmake=false --config-settings wheel.py-api=py3 \
    --config-settings editable.mode=inplace \
    "$(grep --only-matching 'nanobind>=[^"]*' "$root/pyproject.toml")" --editable "$root$extras"
}

configure() {
  announce "configuring $build"
  cmake -S "$root" -B "$build" -G Ninja --log-level=WARNING -DCMAKE_BUILD_TYPE=Release \
    -DNARROWGAUGE_PYTHON=ON -DPython_EXECUTABLE="$venv/bin/python" "$@" >/dev/null
}

compile() {
  cmake --build "$build" --target "$1" |
    sed --unbuffered '/Re-checking globbed directories/d; /^ninja: no work to do/d'
}

# set_up run|test
set_up() {
  local packages=("${build_packages[@]}")
  local extras="" options=() target=_core
  if [[ $1 == test ]]; then
    packages+=(ccache libgtest-dev libgmock-dev)
    extras=cuda,dev
    options=(-DNARROWGAUGE_TESTS=ON)
    target=all
  elif [[ -e /dev/nvidiactl || -e /dev/dxg ]]; then
    extras=cuda
  fi

  mkdir -p "$build"
  {
    flock 9 # Another script may be setting up too.
    install_system_packages "${packages[@]}"
    once "$venv/made" make_venv
    once "$venv/installed-$extras" install_python_packages "$extras"
    once "$build/configured-$1" configure "${options[@]}"
    compile "$target"
  } 9>"$build/lock" >&2 </dev/null
}

# with_nvrtc COMMAND...: lets a C++ program find the copy of NVRTC in the virtual environment.
with_nvrtc() {
  local folders=("$venv"/lib/python*/site-packages/nvidia/cu13/lib)
  LD_LIBRARY_PATH=${folders[0]}${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} "$@"
}

failed_steps=()

# step NAME COMMAND...: goes on after a failure, so that one run shows all that is wrong.
step() {
  local name=$1 start=$SECONDS
  shift
  echo "== $name"
  "$@" || failed_steps+=("$name")
  echo "== $name took $((SECONDS - start)) s"
}

finish_steps() {
  ((${#failed_steps[@]})) || return 0
  printf 'failed: %s\n' "${failed_steps[@]}" >&2
  exit 1
}
