#!/usr/bin/env bash
# Runs a build for Windows under Wine, beside one for Linux that has the stand-in driver.
# usage: test.sh WINDOWS_BUILD LINUX_BUILD [CHECK...]
set -euo pipefail
# shellcheck source=scripts/lib.sh
source "$(dirname "$0")/../../scripts/lib.sh"
# shellcheck source=scripts/windows.sh
source "$root/scripts/windows.sh"

windows=$(realpath "$1") linux=$(realpath "$2")
shift 2
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
start_wine
remove_nvcuda
tests=(wine "$windows/tests/o8_tests.exe")

check_suites() {
    CK_EXCLUDE_TAGS=slow "${tests[@]}"
    wine "$windows/tests/cpp/o8_cpp_tests.exe"
    says "$("$linux/tests/o8_tests" --digest)" "${tests[@]}" --digest
}

# The stored checkpoints, which the suites load, are from Linux. This one goes the other way.
check_crossing() {
    export CK_RUN_SUITE=golden
    O8_TEST_WRITE_GOLDEN=. quietly "${tests[@]}"
    O8_TEST_READ_GOLDEN=. quietly "$linux/tests/o8_tests"
    unset CK_RUN_SUITE
    cp v2.safetensors "Zoë 模型.safetensors"
    says "contents: OK" wine "$windows/tools/optim8.exe" inspect "Zoë 模型.safetensors"
}

check_cuda() {
    says "no NVIDIA driver was found" wine "$windows/tools/optim8.exe" doctor
    install_nvcuda "$linux/tests/standin"
    says "cuda:1 *: OK" wine "$windows/tools/optim8.exe" doctor
    says "$("$linux/tests/o8_tests" --digest)" "${tests[@]}" --backend cuda --digest
    local suite
    for suite in contexts golden handle; do
        CK_RUN_SUITE=$suite quietly "${tests[@]}" --backend cuda
    done
    remove_nvcuda
}

# No MSVC runs here. clang in its mode compiles and links a program, and any extension is an error.
check_msvc() {
    need_packages clang lld
    quietly cmake --install "$windows" --prefix installed
    local foreign
    foreign=$(x86_64-w64-mingw32-objdump -p installed/bin/optim8.dll | grep 'DLL Name' |
        grep -viE ' (advapi32|kernel32|msvcrt)\.dll' || true)
    [[ -z $foreign ]] || die "optim8.dll needs more than Windows has: $foreign"

    mkdir crt
    echo 'void *memset(void *, int, size_t);' >crt/string.h
    local strict=(-pedantic-errors -Wall -Wextra -Werror -D__attribute__=@ -I installed/include)
    clang --target=x86_64-pc-windows-msvc -std=c11 -ffreestanding -mno-stack-arg-probe -I crt \
        "${strict[@]}" -c "$root/tests/windows/msvc.c" -o msvc.obj
    printf '%s\n' "LIBRARY msvcrt.dll" EXPORTS exit memcpy memset >crt/msvcrt.def
    lld-link /machine:x64 /def:crt/msvcrt.def /out:msvcrt.lib
    lld-link /machine:x64 /def:installed/lib/optim8.def /out:optim8.lib
    lld-link /entry:start /subsystem:console /nodefaultlib msvc.obj optim8.lib msvcrt.lib \
        /out:installed/bin/msvc.exe
    wine installed/bin/msvc.exe || die "a program with MSVC's ABI could not step through the DLL"

    if grep -rnE '__(attribute|builtin|typeof|int128|restrict|extension|PRETTY)|pragma GCC' \
        installed/include | grep -v 'define O8_API'; then
        die "a public header uses an extension of GCC's"
    fi
}

(($#)) || set -- suites crossing cuda msvc
for check; do
    say "Windows: $check"
    "check_$check"
done
