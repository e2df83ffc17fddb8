#!/usr/bin/env bash
# Runs Bazel 7 with the given arguments: $BAZEL, bazelisk or bazel if one of them works, or else a
# copy that it installs once under ~/.cache/fusedopt. Needs no root.
set -euo pipefail
cd "$(dirname "$0")/.."
version=$(<.bazelversion)
cache=${XDG_CACHE_HOME:-$HOME/.cache}/fusedopt
conda_prefix=$cache/bazel-$version
bazelisk=$cache/bazelisk
bazelisk_release=${FUSEDOPT_BAZELISK_URL:-https://github.com/bazelbuild/bazelisk/releases/download/v1.28.1}

run_if_bazel_7() {
  if [[ $("$1" --version 2>/dev/null) == "bazel 7."* ]]; then exec "$@"; fi
}

# conda's Bazel has no Java of its own, and the system's may be too old.
run_installed() {
  JAVA_HOME=$conda_prefix/lib/jvm run_if_bazel_7 "$conda_prefix/bin/bazel" "$@"
  run_if_bazel_7 "$bazelisk" "$@"
}

install_with_conda() {
  local conda
  conda=$(command -v micromamba || command -v mamba || command -v conda) || return
  echo "Installing Bazel $version from conda-forge into $conda_prefix" >&2
  "$conda" create --yes --quiet --prefix "$conda_prefix" --override-channels --channel conda-forge \
    "bazel=$version" >&2
}

install_bazelisk() {
  local name download=$bazelisk.download
  name=bazelisk-linux-$(uname -m | sed 's/x86_64/amd64/; s/aarch64/arm64/')
  echo "Downloading $bazelisk_release/$name into $cache" >&2
  "${PYTHON:-python3}" -c 'import sys, urllib.request as r; r.urlretrieve(*sys.argv[1:])' \
    "$bazelisk_release/$name" "$download" 2>&1 | tail -n 1 >&2 || return
  if ! grep -qFx "$(sha256sum <"$download" | sed "s/-$/$name/")" scripts/bazelisk.sha256; then
    echo "The download is not the $name that scripts/bazelisk.sha256 names, so it was deleted." >&2
    rm "$download"
    return 1
  fi
  chmod +x "$download" && mv "$download" "$bazelisk"
}

for candidate in ${BAZEL:+"$BAZEL"} bazelisk bazel; do run_if_bazel_7 "$candidate" "$@"; done
run_installed "$@"
mkdir -p "$cache"
if install_with_conda || install_bazelisk; then run_installed "$@"; fi

cat >&2 <<MESSAGE
Bazel 7 was not found, and could not be installed. Do one of these and try again:
  - put bazelisk on PATH (https://github.com/bazelbuild/bazelisk);
  - install micromamba or conda, so that conda-forge's bazel=$version can be used;
  - set BAZEL to the path of a Bazel 7 binary.
MESSAGE
exit 1
