# shellcheck shell=bash disable=SC2154 # root is lib.sh's, and sources is sources.sh's
# What gpu-check needs: packed on a connected machine, and built on the one with the GPU.

folder=$root/build/gpu-check
prefix=$root/build/prefix-native
packed_sources=("${source_libraries[@]}" openblas pkgconf)
packed_peers=$sources/peers.tar.gz

# keep_cuda_libraries FOLDER VERSION: bitsandbytes has a library for each release of CUDA and of its
# rivals, and loads the nearest one of the same major version.
keep_cuda_libraries() {
    local libraries=$1/bitsandbytes kept="libbitsandbytes_cuda${2%%.*}?.so"
    compgen -G "$libraries/$kept" >/dev/null || die "bitsandbytes has no library for CUDA $2"
    find "$libraries" -name 'libbitsandbytes_*.so' ! -name "$kept" ! -name '*_cpu.so' -delete
}

# pack_peers PYTHON_VERSION CUDA_VERSION: without what they depend on, which PyTorch has brought.
pack_peers() {
    local site=$root/build/packed-peers pins
    mapfile -t pins < <(grep -hE '^(bitsandbytes|flashoptim|torchao)==' \
        "$root"/scripts/requirements/*.txt)
    say "Downloading ${pins[*]}"
    python3 -m pip --version >/dev/null 2>&1 || need_packages python3-pip
    rm -rf "$site"
    quietly python3 -m pip install --target "$site" --no-deps --no-compile --only-binary :all: \
        ${1:+--python-version "$1"} "${pins[@]}" || die "could not download ${pins[*]}"
    [[ -z $2 ]] || keep_cuda_libraries "$site" "$2"
    tar -c -z -f "$packed_peers" -C "$site" .
    rm -rf "$site"
}

# pack PYTHON_VERSION CUDA_VERSION: either may be empty.
pack() {
    [[ $1 =~ ^(3\.[0-9]+)?$ ]] || die "--python takes a version such as 3.12, not '$1'"
    [[ $2 =~ ^([0-9]+(\.[0-9]+)?)?$ ]] || die "--cuda takes a version such as 13.0, not '$2'"
    fetch_sources "${packed_sources[@]}"
    pack_peers "$@"
    say "Take ${sources#"$root"/} ($(du -s -h "$sources" | cut -f 1)) along with the repository."
}

need_libraries() {
    if has_sources "${packed_sources[@]}"; then
        have pkg-config || install_pkgconf "$prefix"
        install_libraries "$prefix"
        install_openblas "$prefix"
    else
        (need_packages check libjansson-dev libxxhash-dev libopenblas-dev) ||
            die "without a network, bring build/sources from 'scripts/gpu-check --fetch'"
    fi
}

build_for_the_gpu() {
    local cuda=ON architectures
    architectures=$(gpu_architectures)
    if ! have nvcc; then
        [[ -z $gpus ]] || die "there is a GPU, but nvcc is not on PATH"
        say "nvcc is not on PATH, so the CUDA back end is not built"
        cuda=OFF
    fi
    need_libraries
    configure gpu-check -DO8_CUDA=$cuda -DCMAKE_CUDA_ARCHITECTURES="${architectures:-90}" \
        -DO8_BUILD_TESTS=ON -DO8_BUILD_BENCH=ON -DO8_BUILD_EXAMPLES=ON -DCMAKE_PREFIX_PATH="$prefix"
    say "Building in ${folder#"$root"/}"
    quietly cmake --build "$folder" --target all
}

sees_the_gpu() { "$1" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())' 2>/dev/null; }

# Sets up scripts/bench and its like, or skips the check. The machine's own PyTorch comes before the
# pinned one, which needs a network.
need_pytorch() {
    export O8_LIBRARY=$folder/python/_native.abi3.so
    if [[ -z ${O8_PYTHON:-} ]] && sees_the_gpu python3; then
        export O8_PYTHON=python3
    else
        sees_the_gpu "$(pytorch_interpreter)" || skip "no PyTorch sees the GPU: set O8_PYTHON"
    fi
    quietly cmake --build "$folder" --target optim8_python ||
        die "could not build the Python package, which needs Python.h (python3-dev)"
}

use_packed_peers() {
    [[ -e $packed_peers ]] || return 0
    local site=$folder/peers-site
    rm -rf "$site"
    mkdir "$site"
    tar -x -z --no-same-owner -f "$packed_peers" -C "$site"
    export PYTHONPATH=$site${PYTHONPATH:+:$PYTHONPATH}
}
