# shellcheck shell=bash disable=SC2154 # root is lib.sh's
# Set-up for what is built against LibTorch. Source it after lib.sh.

# configure_with_libtorch NAME [CMAKE_ARGUMENT...]: configures build/NAME against the LibTorch in
# O8_TORCH_DIR, or else in the pinned torch package. CUDA is used where there are a GPU and nvcc.
configure_with_libtorch() {
    local name=$1 folder=${O8_TORCH_DIR:-} backend=(-DO8_CUDA=OFF) venv gpus
    shift
    gpus=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null) || gpus=
    if [[ -n $gpus ]] && ! have nvcc; then
        say "There is a GPU, but nvcc is not on PATH: building for the CPU only"
        gpus=
    fi
    [[ -z $gpus ]] ||
        backend=(-DO8_CUDA=ON -DCMAKE_CUDA_ARCHITECTURES="$(sort -u <<<"${gpus//./}" | paste -sd ';')")
    if [[ -z $folder ]]; then
        # The package's dependencies are gigabytes of CUDA libraries, which only a GPU needs.
        venv=$(PIP_NO_DEPS=1 python_tools torch) || exit
        [[ -z $gpus ]] || quietly "$venv/bin/pip" install -r "$venv/pins.txt" ||
            die "could not install the CUDA libraries of torch"
        folder=$("$venv/bin/python" -c 'import sysconfig; print(sysconfig.get_path("platlib"))')/torch
    fi
    configure "$name" -DO8_TORCH_DIR="$folder" "${backend[@]}" "$@"
}

# run_with_libtorch TARGET FOLDER [ARGUMENT...]: builds the example or the benchmark, and runs it.
run_with_libtorch() {
    local target=$1 folder=$2
    shift 2
    configure_with_libtorch torch
    build torch "$target"
    exec "$root/build/torch/$folder/$target" "$@"
}
