# shellcheck shell=bash disable=SC2154 # root is lib.sh's
# Programs from conda-forge, for what neither the distribution nor PyPI has. Source it after lib.sh.

# conda_tools NAME PLATFORM PACKAGE...: prints the folder of an environment that holds them.
conda_tools() {
    local folder=$root/build/conda-$1
    if [[ $(cat "$folder/packages.txt" 2>/dev/null) != "${*:2}" ]]; then
        have micromamba || die "this needs micromamba: see https://mamba.readthedocs.io"
        say "Installing ${*:3} into ${folder#"$root"/}"
        rm -rf "$folder"
        quietly micromamba create --yes --prefix "$folder" --platform "$2" --override-channels \
            --channel conda-forge "${@:3}" || die "could not create $folder"
        echo "${*:2}" >"$folder/packages.txt"
    fi
    printf '%s\n' "$folder"
}
