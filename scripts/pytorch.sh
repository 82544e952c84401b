# shellcheck shell=bash disable=SC2154 # root is lib.sh's
# Set-up for the programs in bench/ that are written in Python. Source it after lib.sh.

# Prints O8_PYTHON, or else the interpreter of the pinned environment.
pytorch_interpreter() {
    local python=${O8_PYTHON:-}
    [[ -n $python ]] || python=$(python_tools pytorch)/bin/python || return
    printf '%s\n' "$python"
}

# run_with_pytorch MODULE [ARGUMENT...]: runs a module of bench/ on this checkout's optim8, with
# CUDA where there are a GPU and nvcc. O8_LIBRARY names the _native.abi3.so of a target
# optim8_python that is already built.
run_with_pytorch() {
    local python library=${O8_LIBRARY:-} backend=(-DO8_CUDA=OFF) gpus
    python=$(pytorch_interpreter) || exit
    if [[ -z $library ]]; then
        gpus=$(usable_gpus)
        [[ -z $gpus ]] || backend=(-DO8_CUDA=ON -DCMAKE_CUDA_ARCHITECTURES="$gpus")
        build python optim8_python "${backend[@]}" -DPython_EXECUTABLE="$(command -v "$python")"
        library=$root/build/python/python/_native.abi3.so
    fi
    ln -sfn "$(realpath "$library")" "$root/python/optim8/_native.abi3.so"
    PYTHONPATH=$root/python:$root/bench${PYTHONPATH:+:$PYTHONPATH} exec "$python" -m "$@"
}
