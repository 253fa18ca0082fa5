# shellcheck shell=bash
# The set-up that ./dryfit and scripts/test share. A stage leaves its stamp only when it has finished, so an
# interrupted one runs again. All that it says goes to standard error.
#
#   DRYFIT_VENV         where everything goes (default .venv)
#   DRYFIT_PYTHON       the Python to start from (default python3); its torch is used if it is a supported one
#   DRYFIT_TORCH        the torch to use instead, such as 2.11 or newest
#   DRYFIT_OFFLINE      if set, nothing is installed or downloaded
#   DRYFIT_CMAKE_ARGS   more arguments for CMake

root=$(readlink -f "${BASH_SOURCE[0]%/*}/..")
venv=$(readlink -m "${DRYFIT_VENV:-$root/.venv}")
build=$venv/build
python=$venv/bin/python
base=${DRYFIT_PYTHON:-python3}

say() { printf 'dryfit: %s\n' "$*" >&2; }
fail() { say "$*"; exit 1; }

# Installs those of the given Debian packages that are missing, where that is possible.
install_debian_packages() {
  [[ -z ${DRYFIT_OFFLINE:-} ]] && command -v apt-get >/dev/null || return 0
  local missing=() as_root=() package
  for package in "$@"; do
    [[ $(dpkg-query -W -f='${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  if ((EUID != 0)); then
    as_root=(sudo -n)
    sudo -n true 2>/dev/null || { say "not installing ${missing[*]}: that needs root"; return 0; }
  fi
  say "installing ${missing[*]}"
  local apt=("${as_root[@]}" env DEBIAN_FRONTEND=noninteractive)
  # An interrupted install must be finished first. If another one is running instead, apt waits for it.
  "${apt[@]}" dpkg --configure -a </dev/null &>/dev/null || true
  apt+=(apt-get -qq -o DPkg::Lock::Timeout=300)
  { "${apt[@]}" update && "${apt[@]}" install -y --no-install-recommends "${missing[@]}"; } </dev/null >/dev/null ||
    say "could not install ${missing[*]}; going on without"
}

# Prints the requirements that pyproject.toml lists for the package and the given extras.
requirements() {
  "$python" - "$root/pyproject.toml" "$@" <<'PYTHON'
import sys, tomllib
project = tomllib.load(open(sys.argv[1], "rb"))["project"]
print(*project["dependencies"], *(line for extra in sys.argv[2:] for line in project["optional-dependencies"][extra]), sep="\n")
PYTHON
}

install_tools() {
  install_debian_packages g++ git zlib1g-dev libfmt-dev nlohmann-json3-dev libcli11-dev libssl-dev libhttp-parser-dev \
    python3-venv python3-dev
  command -v "${CXX:-c++}" >/dev/null || fail "no C++ compiler. Install g++ 12 or newer."
}

# Prints the version and the folder of a Python's torch, if it has a supported one.
torch_of() { "$1" "$root/scripts/torches.py" installed; }

# What the choice of torch depends on. Reading it starts no Python, so that every run can afford to.
choice_inputs() {
  local files=()
  [[ ! -f $venv/.watched ]] || mapfile -t files <"$venv/.watched"
  echo "$root $venv ${DRYFIT_TORCH:-} $(command -v "$base")"
  grep -s '^__version__' /dev/null "${files[@]}" || true
}

make_environment() {
  say "making a Python environment in $venv"
  # It may exist already, made from another Python.
  [[ $("$base" -c 'import sys; print(sys.prefix)') -ef $venv ]] ||
    { rm -f "$venv"/bin/python{,3,3.[0-9][0-9]} && "$base" -m venv "$venv"; }
}

# pip writes no programs, such as torchrun, for the packages that it finds borrowed. These copies run in our environment.
borrowed_program="# Copied by dryfit from the environment whose packages it borrows."
borrow_programs() {
  local program
  for program in "$("$base" -c 'import sysconfig; print(sysconfig.get_path("scripts"))')"/*; do
    [[ -f $program && ! -e $venv/bin/${program##*/} ]] && head -c 256 "$program" | head -n 1 | grep -aq '^#!.*python' || continue
    { printf '#!%s\n%s\n' "$python" "$borrowed_program" && tail -n +2 "$program"; } >"$venv/bin/${program##*/}"
    chmod +x "$venv/bin/${program##*/}"
  done
}

# Gives the environment the user's torch if that is supported, and else keeps the one that it has, or plans the newest.
choose_torch() {
  "$base" -c 'import sys; sys.exit(sys.version_info < (3, 11))' || fail "needs Python 3.11 or newer. Set DRYFIT_PYTHON to one."
  local supported wanted=${DRYFIT_TORCH:-} users present="" borrowed
  supported=$("$base" "$root/scripts/torches.py" supported)
  wanted=${wanted/newest/${supported##* }}
  [[ -z $wanted || " $supported " == *" $wanted "* ]] || fail "torch $wanted is not supported. Choose from $supported."
  users=$(torch_of "$base")
  [[ ! -x $python ]] || present=$(torch_of "$python")
  [[ $users == ${wanted:+$wanted.}* ]] || users=""
  if [[ -z $present || $present != ${wanted:+$wanted.}* || ${users:-$present} != "$present" ]]; then
    make_environment
    borrowed=$(site_packages)/installed-torch.pth
    rm -f "$borrowed"
    grep -lZsxF "$borrowed_program" "$venv"/bin/* | xargs -0r rm || true
    if [[ -n $users ]]; then
      [[ -z $(torch_of "$python") ]] || "$python" -m pip uninstall -q -y torch torchvision # They would hide the user's.
      dirname "${users#* }" >"$borrowed"
      borrow_programs
    fi
    present=$users
  fi
  # An exact version keeps pip from replacing torch to suit the newest torchvision.
  local requirement="torch==${wanted:-${supported##* }}.*"
  [[ -z $present ]] || { requirement="torch==${present%% *}" && say "using torch ${present/ / in }"; }
  if [[ $(cat "$venv/.torch" 2>/dev/null) != "$requirement" ]]; then
    rm -f "$venv"/.done-*packages
    echo "$requirement" >"$venv/.torch"
  fi
  # A build folder cannot be moved, and belongs to one torch.
  grep -qsxF "$root $venv $present" "$venv/.built-for" || rm -rf "$build" "$venv"/{lint,sanitize,fuzz,.done-build,.done-*packages}
  watch_torch
}

# Notes where a torch is or could appear, so that the next run sees whether one has changed.
watch_torch() {
  local present interpreter
  present=$(torch_of "$python")
  echo "$root $venv $present" >"$venv/.built-for"
  for interpreter in "$base" "$python"; do
    "$interpreter" -c 'import os, sys; print(*(os.path.join(place, "torch/version.py") for place in sys.path[1:]), sep="\n")'
  done >"$venv/.watched"
  choice_inputs >"$venv/.chosen"
}

site_packages() { "$python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }

install_packages() {
  [[ -z ${DRYFIT_OFFLINE:-} ]] || return 0
  say "installing Python packages ($*); torch, if it is missing, is a download of about 3 GB"
  # Most modules are never imported, so Python is left to compile the others, if it may keep the result.
  local bytecode=--no-compile
  [[ -z ${PYTHONDONTWRITEBYTECODE:-} ]] || bytecode=--compile
  "$python" -m pip install "$bytecode" --progress-bar "$([[ -t 2 ]] && echo on || echo off)" -r "$venv/.torch" -r <(requirements "$@") |
    grep --line-buffered -v '^Requirement already' || ((PIPESTATUS[0] == 0)) || fail "pip failed. Run the command again to go on."
  watch_torch
}

# One for each core, as far as the free memory allows.
build_jobs() {
  awk -v cores="$(nproc)" '/MemAvailable/ { n = int($2 / 2500000); print n < 1 ? 1 : n < cores ? n : cores }' /proc/meminfo
}

build_target() {
  PATH=$venv/bin:$PATH cmake --build "$build" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(build_jobs)}" --target "$1" ||
    fail "the build failed; see above."
}

# configure [CMAKE ARGUMENT...]
configure() {
  # shellcheck disable=SC2086
  PATH=$venv/bin:$PATH cmake -S "$root" -B "$build" -G Ninja --log-level=WARNING -DPython_EXECUTABLE="$python" "$@" \
    ${DRYFIT_CMAKE_ARGS:-} || fail "CMake failed; see above."
}

# The same with the C++ tests, which alone need GoogleTest.
configure_tests() {
  install_debian_packages libgtest-dev
  configure -DDRYFIT_BUILD_TESTS=ON "$@" >&2
}

build_product() {
  say "building; the first time takes a few minutes"
  configure
  build_target all
  printf '%s\n' "$root/python" "$build/site" >"$(site_packages)/dryfit.pth"
  printf '#!/usr/bin/env bash\nexec %q -P -m dryfit "$@"\n' "$python" >"$venv/bin/dryfit"
  chmod +x "$venv/bin/dryfit"
}

# Whether a stage has finished in this place since any of the given files changed.
is_fresh() {
  local stamp=$venv/.done-$1
  shift
  [[ -f $stamp && $(<"$stamp") == "$root $venv" ]] || return 1
  (($# == 0)) || [[ -z $(find "$@" -newer "$stamp" -print -quit 2>&1) ]]
}

# unless CONDITION COMMAND: runs the command, unless the condition holds now or once other set-ups have finished.
unless() {
  $1 && return
  mkdir -p "$venv"
  (
    flock -n 9 || { say "waiting for another set-up to finish"; flock 9; }
    $1 && exit
    $2 </dev/null >&2
  ) 9>"$venv/.lock"
}

# stage NAME "COMMAND" FILE...: runs the command unless the stage is fresh.
stage() {
  local name=$1 command=$2 files=("${@:3}")
  stage_is_fresh() { is_fresh "$name" "${files[@]}"; }
  run_stage() {
    echo "$root $venv" >"$venv/.started-$name" # Dated now, so that an edit made meanwhile counts.
    $command
    mv "$venv/.started-$name" "$venv/.done-$name"
  }
  unless stage_is_fresh run_stage
}

torch_is_chosen() { [[ -f $venv/.chosen && $(<"$venv/.chosen") == "$(choice_inputs)" ]]; }

set_up_packages() {
  stage tools install_tools "$root/scripts/setup.sh"
  unless torch_is_chosen choose_torch
  stage "${DRYFIT_OFFLINE:+no-}packages" "install_packages models build" "$root/pyproject.toml"
}

set_up() {
  set_up_packages
  stage build build_product "$root"/{CMakeLists.txt,cmake,data,include,src,python/bindings}
}
