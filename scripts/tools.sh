# shellcheck shell=bash
# Sourced by the other scripts: creates the project's conda-forge environments and puts them on PATH.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
tools=${IDIST_TOOLS:-$root/.tools}
# shellcheck disable=SC2034 # read by the scripts that source this
jobs=${IDIST_JOBS:-$(nproc)}

say() { printf '==> %s\n' "$*" >&2; }
die() {
  printf '%s: %s\n' "$(basename "$0")" "$*" >&2
  exit 1
}

download() { # URL FILE
  if command -v curl >/dev/null; then
    curl --fail --location --progress-bar --connect-timeout 15 --output "$2" "$1"
  elif command -v wget >/dev/null; then
    wget --quiet --show-progress --timeout 15 --tries 2 --output-document "$2" "$1"
  else
    say "neither curl nor wget is installed"
    return 1
  fi
}

fetch_micromamba() {
  local platform releases=${IDIST_MICROMAMBA_RELEASES:-https://github.com/mamba-org/micromamba-releases/releases/latest/download}
  case $(uname -m) in
    x86_64) platform=linux-64 ;;
    aarch64) platform=linux-aarch64 ;;
    *) die "no micromamba is published for $(uname -m); install micromamba, mamba or conda" ;;
  esac
  say "Fetching micromamba into $tools/bin"
  mkdir -p "$tools/bin"
  local part=$tools/bin/micromamba.part
  if ! download "$releases/micromamba-$platform" "$part" ||
    ! download "$releases/micromamba-$platform.sha256" "$part.sha256"; then
    die "cannot download micromamba from $releases; install micromamba, mamba or conda and run this again"
  fi
  [[ $(sha256sum <"$part" | cut -c1-64) == "$(cut -c1-64 "$part.sha256")" ]] ||
    die "the downloaded micromamba does not match its checksum; run this again"
  rm "$part.sha256"
  chmod +x "$part"
  mv "$part" "$tools/bin/micromamba"
}

# Makes $tools/NAME match FILE. The copy of FILE is written last, so an interrupted run starts over.
ensure_environment() { # NAME FILE
  local prefix=$tools/$1 file=$2 installer
  cmp -s "$file" "$prefix/.environment.yml" && return
  installer=$(command -v micromamba mamba conda | head -n 1) || true
  if [[ -z $installer ]]; then
    installer=$tools/bin/micromamba
    [[ -x $installer ]] || fetch_micromamba
    export MAMBA_ROOT_PREFIX=$tools/mamba
  fi
  say "Installing ${file#"$root"/} into $prefix; this is done once, and takes a minute or two"
  rm -rf "$prefix"
  "$installer" env create --yes --quiet --prefix "$prefix" --file "$file" >&2 ||
    die "$installer could not install $file; check the network and the free space, and run this again"
  cp "$file" "$prefix/.environment.yml"
}

# Installs torch from pip, with what the tests need, into a virtual environment of the Python on PATH.
ensure_pip_torch() { # VERSION FOLDER
  local venv=$2 packages=("torch==$1.*" clearml numpy pytest pytest-xdist pytorch-ignite pyyaml tqdm)
  # The list is written last, so an interrupted run starts over.
  [[ $(cat "$venv/.packages" 2>/dev/null) != "${packages[*]}" ]] || return 0
  say "Installing torch $1 into $venv; this is done once, and takes a few minutes"
  python -m venv --clear "$venv"
  "$venv/bin/pip" install --quiet "${packages[@]}" >&2 ||
    die "pip could not install torch $1; check the version, the network and the free space"
  echo "${packages[*]}" >"$venv/.packages"
}

use_build_environment() {
  ensure_environment env "$root/environment.yml"
  export PATH=$tools/env/bin:$PATH
  # Paths relative to the checkout let clones share much of one cache.
  export CCACHE_BASEDIR=$root CCACHE_NOHASHDIR=1 CCACHE_COMPILERCHECK='%compiler% -dumpfullversion -dumpversion'
  export CCACHE_SLOPPINESS=pch_defines,time_macros # else it passes over all that uses a precompiled header
}

use_lint_environment() {
  ensure_environment lint "$root/scripts/env/lint.yml"
  export PATH=$PATH:$tools/lint/bin
}

# Compiles Horovod for PyTorch into an environment, once. The variables choose its controller.
build_horovod() { # NAME VARIABLE=VALUE...
  local prefix=$tools/$1 package=horovod==0.28.1
  shift
  [[ -e $prefix/.$package ]] && return
  say "Compiling $package into $prefix"
  # HOROVOD_DEBUG turns the optimizer off, which shortens the build. The tests move only a few numbers.
  env "$@" PATH="$prefix/bin:$PATH" MAKEFLAGS="-j$jobs" HOROVOD_DEBUG=1 \
    CC="$prefix/bin/x86_64-conda-linux-gnu-gcc" CXX="$prefix/bin/x86_64-conda-linux-gnu-g++" \
    HOROVOD_WITH_PYTORCH=1 HOROVOD_WITHOUT_TENSORFLOW=1 HOROVOD_WITHOUT_MXNET=1 \
    python -m pip install --verbose --no-deps --no-build-isolation --no-cache-dir --no-binary horovod "$package" >&2 ||
    die "Horovod did not compile; the reason is above"
  touch "$prefix/.$package"
}

build_dir() { # PRESET
  if [[ $1 == default ]]; then echo "$root/build"; else echo "$root/build/presets/$1"; fi
}

# Builds the library and its tests into FOLDER, with the libraries in PREFIX and the usual build's launcher.
# It takes the system's compiler, since the project's own would also find the LibTorch beside it.
build_variant() { # FOLDER PREFIX [CMAKE OPTION...]
  local dir=$1 prefix=$2
  shift 2
  "$root/scripts/build" idistrun
  say "Building in ${dir#"$PWD"/}"
  cmake -S "$root" -B "$dir" -G Ninja -DCMAKE_CXX_COMPILER="${CXX:-/usr/bin/c++}" -DCMAKE_CXX_COMPILER_LAUNCHER=ccache \
    -DCMAKE_PREFIX_PATH="$prefix" -DCMAKE_EXE_LINKER_FLAGS="-L$prefix/lib" -DCMAKE_BUILD_RPATH="$prefix/lib" \
    -DMPI_HOME="$prefix" -DIDIST_MPI=ON -DIDIST_BUILD_LAUNCHER=OFF -DIDIST_WERROR=ON \
    -DCMAKE_EXPORT_COMPILE_COMMANDS=ON "$@" >&2
  cmake --build "$dir" --parallel "$jobs" -- -k 0 >&2
  ln -sf "$root/build/bin/idistrun" "$dir/bin/idistrun"
}
