#!/usr/bin/env bash
# Installs what scripts/wheels wrote as a user would: outside the checkout, and with no nvcc.
# usage: test.sh STANDIN_FOLDER [CHECK...]
set -euo pipefail
# shellcheck source=scripts/lib.sh
source "$(dirname "$0")/../../scripts/lib.sh"
# shellcheck source=scripts/conda.sh
source "$root/scripts/conda.sh"
# shellcheck source=scripts/windows.sh
source "$root/scripts/windows.sh"

standin=$(realpath "$1")
shift
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH PYTHONDONTWRITEBYTECODE CUDACXX CUDAARCHS CUDA_PATH CUDAToolkit_ROOT O8_CUDA CMAKE_ARGS
linux_wheel=$(compgen -G "$root/dist/*manylinux*_$(uname -m).whl") || die "run scripts/wheels first"
windows_wheel=$(compgen -G "$root/dist/*win_amd64.whl" || true)
train=$root/python/tests/train.py

# new_environment NAME [REQUIREMENTS]: sets python. Only torch and its like are lent by the pinned
# environment, since they take minutes to install.
new_environment() {
    local pinned
    pinned=$(python_tools "${2:-pytorch}")
    quietly "$pinned/bin/python" -m venv "$1"
    python=$work/$1/bin/python
    site_packages "$pinned" >"$(site_packages "$1")/torch.pth"
}

# install REQUIREMENT: leaves the build's output in build.log.
install() {
    local toolkits
    toolkits=$({ type -ap nvcc || true; } | xargs -r dirname | tr '\n' ';')/usr/local/cuda/bin
    "$python" -m pip install --verbose --no-deps --ignore-installed \
        --no-cache-dir --config-settings=cmake.define.CMAKE_IGNORE_PATH="$toolkits" "$1" &>build.log
}

# These builds test the wiring, so the CPU's kernels are left unoptimized.
install_from_source() {
    SKBUILD_CMAKE_BUILD_TYPE=None CFLAGS="-Dalways_inline=unused -Dflatten=unused" install "$1" ||
        die "could not install $1: $(tail -n 40 build.log)"
    says "optim8: *nvidia/cu13/bin/nvcc" cat build.log
}

trains_and_has_kernels() {
    "$python" "$train" "${python%/bin/python}"
    LD_LIBRARY_PATH=$standin says "$1*cuda:0 *: OK*cuda:1 *: OK" "$python" -m optim8
}

# pretend_gpu LINE: what nvidia-smi says from now on.
pretend_gpu() {
    mkdir -p pretend
    printf '#!/bin/sh\necho "%s"\n' "$1" >pretend/nvidia-smi
    chmod +x pretend/nvidia-smi
    PATH=$work/pretend:$PATH
}

# unpack WHEEL LIBRARY: it must be the only file besides Python's.
unpack() {
    rm -rf unpacked
    python3 -m zipfile --extract "$1" unpacked
    [[ $(find unpacked -type f ! -regex '.*\.pyi?' ! -name py.typed ! -path '*.dist-info/*') == "$2" ]] ||
        die "${1##*/} should hold one library and Python files"
}

check_contents() {
    local library=unpacked/optim8/_native.abi3.so
    unpack "$linux_wheel" $library
    if readelf -d $library | grep -E 'NEEDED|R(UN)?PATH' |
        grep -vE '\[(ld-linux.*|lib(c|m|dl|pthread|gomp))\.so\.[0-9]\]'; then
        die "the Linux wheel needs more than the C library and libgomp"
    fi
    says "sm_75*sm_80*sm_90*sm_100*sm_120" \
        "$(python_tools sass)"/lib/python*/site-packages/nvidia/cu13/bin/cuobjdump --list-elf $library
    grep -qaF '.target sm_90' $library || die "the kernels are compressed"

    [[ -n $windows_wheel ]] || return 0
    unpack "$windows_wheel" unpacked/optim8/_native.pyd
    if objdump -p unpacked/optim8/_native.pyd | grep 'DLL Name' |
        grep -viE ' (advapi32|kernel32|msvcrt|python3)\.dll'; then
        die "the Windows wheel needs more than Windows and Python have"
    fi
}

check_linux_wheel() {
    new_environment wheel
    install "$linux_wheel" || die "$(<build.log)"
    trains_and_has_kernels "by nvcc 12.9"
    O8_STANDIN_VERSION=12010 trains_and_has_kernels "driver *for CUDA 12.1;"
    if LD_LIBRARY_PATH=$standin O8_STANDIN_VERSION=12000 "$python" -m optim8 &>old.log; then
        die "the diagnosis passed a driver that is too old"
    fi
    says "too old*Update the driver" cat old.log
}

check_sdist() (
    new_environment sdist
    pretend_gpu "8.9, 550.54.14"
    ! install "$root"/dist/*.tar.gz || die "it built kernels that the driver cannot run"
    says "driver is release 550*wheels" cat build.log
    pretend_gpu "7.5, 580.65.06"
    install_from_source "$root"/dist/*.tar.gz
    trains_and_has_kernels "kernels   75-virtual;75-real,"
)

check_git() {
    new_environment git
    snapshot_repository repository
    CUDAARCHS=90-virtual install_from_source "git+file://$work/repository"
    trains_and_has_kernels "kernels   90-virtual,"
}

# passes_tests REQUIREMENTS
passes_tests() {
    new_environment "$1" "$1"
    install "$linux_wheel" || die "$(<build.log)"
    env -C "$root" "$python" -m pytest --quiet
}

check_oldest_torch() { passes_tests pytorch-oldest; }
check_newest_torch() { passes_tests pytorch; }

check_windows_wheel() {
    local home packages=$root/build/wine-packages pins=$root/scripts/requirements/pytorch-windows.txt
    local pip=(quietly "$(python_tools wheels)/bin/pip" install --no-deps --no-compile
        --platform win_amd64 --python-version 3.11 --only-binary :all:)
    home=$(conda_tools windows-tests win-64 python=3.11) # 3.12 needs more of WMI than Wine 8 has
    if ! cmp -s "$pins" "$packages/pins.txt"; then
        rm -rf "$packages"
        "${pip[@]}" --target "$packages" -r "$pins"
        cp "$pins" "$packages/pins.txt"
    fi
    "${pip[@]}" --target installed "$windows_wheel"
    start_wine
    install_nvcuda "$standin"
    export PYTHONPATH="Z:$work/installed;Z:$packages" WINEPATH="Z:$home/Library/bin"
    # Wine 8 lacks functions that torch's OpenMP and NumPy call. conda-forge has Microsoft's runtime.
    export KMP_AFFINITY=disabled WINEDLLOVERRIDES="$WINEDLLOVERRIDES;ucrtbase=n,b"
    local python=(wine "$home/python.exe")
    says "cuda:1 *: OK" "${python[@]}" -m optim8
    remove_nvcuda
    quietly "${python[@]}" "$train" "Z:$work/installed"
    # Its dbghelp.dll faults, and recovers, when torch makes a backtrace for an error.
    env -C "$root" "${python[@]}" -m pytest --quiet -p no:faulthandler \
        python/tests/test_{golden,hard_numbers,resume,tensors}.py
}

(($#)) || set -- contents linux_wheel sdist git
for check; do
    say "Wheels: $check"
    "check_$check"
done
