#!/usr/bin/env bash
# Installs the package in each way, and trains with it outside the checkout. The wheel, which alone
# is optimized, stays installed in the environment.
# usage: install.sh VIRTUAL_ENVIRONMENT
set -euo pipefail
# shellcheck source=scripts/lib.sh
source "$(dirname "$0")/../../scripts/lib.sh"

python=$(realpath "$1")/bin/python
pip=(quietly "$python" -m pip)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH
version=$(sed -nE 's/^project\(optim8 VERSION ([0-9.]+).*/\1/p' "$root/CMakeLists.txt")

# train_with FOLDER: the package must come from that folder.
train_with() {
    "$python" "$root/python/tests/train.py" "$1"
    says "optim8    $version*cpu *: OK" "$python" -m optim8
}

# install_unoptimized NAME REQUIREMENT: this tests the wiring, so it takes the quickest build.
install_unoptimized() {
    say "Python package: pip install $2"
    O8_CUDA=OFF SKBUILD_CMAKE_BUILD_TYPE=None CFLAGS="-Dalways_inline=unused -Dflatten=unused" \
        env -C "$root" "$python" -m pip install --quiet --disable-pip-version-check --no-deps \
        --target "$work/$1" "$2"
    PYTHONPATH=$work/$1 train_with "$work/$1"
}

install_wheel() {
    say "Python package: a wheel"
    # The setting would fail a build that looked for Jansson or xxHash.
    "${pip[@]}" wheel --no-deps --wheel-dir wheels "$root" \
        --config-settings=cmake.define.CMAKE_DISABLE_FIND_PACKAGE_PkgConfig=ON
    local wheel needed
    wheel=wheels/optim8-$version-cp310-abi3-linux_$(uname -m).whl
    [[ $(echo wheels/*) == "$wheel" ]] || die "expected $wheel, and got: $(echo wheels/*)"
    "$python" -m zipfile --extract "$wheel" unpacked
    [[ $(find unpacked -type f ! -regex '.*\.pyi?' ! -name py.typed ! -path '*.dist-info/*') == \
        unpacked/optim8/_native.abi3.so ]] || die "the wheel should hold one library and Python files"
    needed=$(readelf -d unpacked/optim8/_native.abi3.so | grep NEEDED)
    if grep -vE '\[(ld-linux.*|lib(c|m|dl|rt|pthread|gomp|omp))\.so' <<<"$needed"; then
        die "the wheel's library needs more than the C library and OpenMP"
    fi
    "${pip[@]}" install --no-deps --force-reinstall "$wheel"
    train_with "${python%/bin/python}"
}

install_unoptimized from-folder .
snapshot_repository "$work/repository"
install_unoptimized from-git "git+file://$work/repository"
install_wheel
