# shellcheck shell=bash disable=SC2154 # root is lib.sh's
# Set-up for what is built against LibTorch. Source it after lib.sh.

# configure_with_libtorch NAME [CMAKE_ARGUMENT...]: configures build/NAME against the LibTorch in
# O8_TORCH_DIR, or else in the pinned torch package. CUDA is used where there are a GPU and nvcc.
configure_with_libtorch() {
    local name=$1 folder=${O8_TORCH_DIR:-} backend=(-DO8_CUDA=OFF) venv gpus
    shift
    gpus=$(usable_gpus)
    [[ -z $gpus ]] || backend=(-DO8_CUDA=ON -DCMAKE_CUDA_ARCHITECTURES="$gpus")
    if [[ -z $folder ]]; then
        venv=$(python_tools pytorch) || exit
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
