# shellcheck shell=bash disable=SC2154 # root is lib.sh's
# The checks behind the lint and tidy stages of scripts/test. They run in the repository's root.

# find_files FIND_TEST...: the project's files that pass the test, also outside a git checkout.
find_files() {
    find . \( -path ./build -o -path ./third_party -o -name .git -o -name '.venv*' \) -prune -o -type f \( "$@" \) \
        -printf '%P\n' | sort
}

# scripts_in LANGUAGE_PATTERN EXTENSION: files with that extension or that interpreter.
scripts_in() {
    find_files -name "*.$2" -o -perm -u+x -exec sed -nE "1{/^#!.*[\/ ]($1)\$/q0};q1" {} \;
}

# llvm_tool NAME: prints the command. Releases format and warn differently, so the
# code follows one; the distribution's own serves where that one is not packaged.
llvm_tool() {
    local release=14 tool=$1
    if (need_packages "$tool-$release" "libomp-$release-dev") && have "$tool-$release"; then
        tool+=-$release
    else
        say "Using this system's $tool, whose verdict may differ from release $release's"
        need_packages "$tool" libomp-dev
    fi
    printf '%s\n' "$tool"
}

lint_format_and_scripts() {
    local clang_format venv with_torch status=0 c_family shell python typed
    need_packages shellcheck
    clang_format=$(llvm_tool clang-format)
    venv=$(python_tools lint)
    with_torch=$(python_tools pytorch)
    mapfile -t c_family < <(find_files -regex '.*\.\(c\|h\|cpp\|hpp\|cu\|cuh\)')
    mapfile -t shell < <(scripts_in 'sh|bash' sh)
    mapfile -t python < <(scripts_in python3 py && find_files -name '*.pyi')
    mapfile -t typed < <(printf '%s\n' "${python[@]}" | grep -vE '^(python/tests|tests/checkpoint)/')

    "$clang_format" --dry-run --Werror "${c_family[@]}" || status=1
    shellcheck --external-sources "${shell[@]}" || status=1
    "$venv/bin/ruff" format --diff "${python[@]}" || status=1
    "$venv/bin/ruff" check "${python[@]}" || status=1
    "$venv/bin/mypy" --strict --scripts-are-modules --cache-dir build/mypy-cache \
        --python-executable "$with_torch/bin/python" "${typed[@]}" || status=1
    "$venv/bin/mypy" --strict --cache-dir build/mypy-cache \
        --python-executable "$(python_tools safetensors)/bin/python" tests/checkpoint || status=1
    return "$status"
}

# clang-tidy counts aloud the warnings that it hides.
without_counts() { grep -v 'warnings\? generated' >&2; }

# lint_with_clang_tidy JOBS BUILD...: checks each source file with the flags of the first build
# that compiles it, and the kernels with those of every build, since they differ by instruction
# set. A file that no build compiles is an error, so that none escapes.
lint_with_clang_tidy() {
    local jobs=$1 clang_tidy file name compiled work=()
    shift
    clang_tidy=$(llvm_tool clang-tidy)
    while read -r file; do
        compiled=0
        for name; do
            grep -qF "\"file\": \"$root/$file\"" "build/$name/compile_commands.json" || continue
            [[ $compiled == 0 || $name != *windows ]] || continue # it has no other instruction set
            compiled=1
            work+=("-p=build/$name" "$file")
            [[ $file == kernels/* ]] || break
        done
        ((compiled)) || die "no build compiles $file, so clang-tidy cannot check it"
    done < <(find_files -regex '.*\.\(c\|cpp\)')
    say "Checking $((${#work[@]} / 2)) files with $clang_tidy"
    # MinGW's constants would get a lower-case suffix, which is reported with no place to excuse.
    printf '%s\0' "${work[@]}" |
        xargs -0 -n 2 -P "$jobs" "$clang_tidy" --quiet --extra-arg=-Wno-unknown-warning-option \
            '--extra-arg=-D__MSABI_LONG(x)=x##L' \
            2> >(without_counts)
}

# lint_cuda_with_clang_tidy JOBS: checks the .cu files, and the headers that they include, as device
# code. That takes a clang that can read CUDA's headers, so both are pinned.
lint_cuda_with_clang_tidy() {
    local venv cuda stubs=$root/build/tidy-stubs
    venv=$(python_tools nvcc-tidy)
    cuda=$(pinned_cuda)
    # clang includes this header of cuRAND's in every CUDA file.
    mkdir -p "$stubs" && : >"$stubs/curand_mtgp32_kernel.h"
    say "Checking the CUDA kernels with $(<"$venv/pins.txt")"
    find_files -name '*.cu' |
        xargs -P "$1" -I FILE "$venv/bin/clang-tidy" --quiet FILE -- -x cuda -std=c++17 \
            --cuda-device-only --cuda-gpu-arch=sm_90 --cuda-path="$cuda" -nocudalib \
            -Wno-unknown-cuda-version -isystem "$stubs" -isystem "$cuda/include" \
            -isystem "$cuda/include/cccl" -I . -I include 2> >(without_counts)
}
