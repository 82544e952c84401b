# shellcheck shell=bash disable=SC2154 # root is lib.sh's
# Libraries from the distribution's source packages, for where its binaries do not fit: another
# architecture, or an offline machine of another release. Source it after lib.sh.

sources=$root/build/sources
source_libraries=(check jansson xxhash)

archive_of() { compgen -G "$sources/$1_*.orig.tar.*z*"; }

has_sources() {
    local package
    for package; do archive_of "$package" >/dev/null || return; done
}

# fetch_sources PACKAGE...: downloads the upstream archives into build/sources. It runs apt on a
# private copy of its configuration, so it needs no root and leaves the host's as it is.
fetch_sources() {
    local apt=$root/build/apt list
    rm -rf "$apt"
    mkdir -p "$apt"/{lists/partial,parts,downloads} "$sources"
    for list in /etc/apt/sources.list /etc/apt/sources.list.d/*.{list,sources}; do
        [[ -f $list ]] || continue
        sed -E 's/^Types:.*/Types: deb-src/; /^deb-src /d; s/^deb /deb-src /' "$list" \
            >"$apt/parts/${list##*/}"
    done
    local private=(apt-get -q -o Dir::Etc::SourceList=/dev/null -o "Dir::Etc::SourceParts=$apt/parts"
        -o "Dir::State::Lists=$apt/lists" -o "Dir::Cache=$apt")
    say "Downloading the sources of $*"
    quietly "${private[@]}" update || true # as in need_packages
    quietly env -C "$apt/downloads" "${private[@]}" source --download-only "$@" ||
        die "could not download the sources of $*"
    local package
    for package; do
        rm -f "$sources/$package"_*
        mv "$apt/downloads/$package"_*.orig.tar.*z* "$sources"
    done
    rm -rf "$apt"
}

# unpack_source PACKAGE PREFIX: prints the folder, under PREFIX, that it unpacked into.
unpack_source() {
    local folder=$2/src/$1
    rm -rf "$folder"
    mkdir -p "$folder"
    # tar would need the xz program.
    env -C "$folder" cmake -E tar xf "$(archive_of "$1" | head -n 1)" && printf '%s\n' "$folder"/*
}

# install_source PACKAGE PREFIX [CMAKE_ARGUMENT...]: builds a fetched CMake project into PREFIX.
install_source() {
    local package=$1 prefix=$2 folder
    shift 2
    [[ ! -e $prefix/lib/pkgconfig/$package.pc ]] || return 0
    say "Building $package into ${prefix#"$root"/}"
    need_build_tools
    folder=$(unpack_source "$package" "$prefix")
    quietly cmake -S "$folder" -B "$folder/out" -G Ninja -DCMAKE_BUILD_TYPE=Release \
        -DCMAKE_INSTALL_PREFIX="$prefix" -DCMAKE_INSTALL_LIBDIR=lib -DBUILD_TESTING=OFF \
        -DCMAKE_POSITION_INDEPENDENT_CODE=ON -DCMAKE_POLICY_VERSION_MINIMUM=3.5 "$@"
    quietly cmake --build "$folder/out" --target install
}

# xxHash is used as a header alone.
install_xxhash() {
    [[ ! -e $1/include/xxhash.h ]] || return 0
    install -D -m 644 -t "$1/include" "$(unpack_source xxhash "$1")/xxhash.h"
    printf '%s\n' "Name: xxhash" "Description: the header alone" "Version: 0.8" \
        "Cflags: -I$1/include" >"$1/lib/pkgconfig/libxxhash.pc"
}

# install_openblas PREFIX: only what the demo calls, which is single precision on one thread each.
install_openblas() {
    # It does not recognise processors that are newer than itself.
    local target=GENERIC
    if grep -qw avx2 /proc/cpuinfo; then target=HASWELL; fi
    [[ $(uname -m) != aarch64 ]] || target=ARMV8
    install_source openblas "$1" -DTARGET=$target -DBUILD_SINGLE=ON -DBUILD_WITHOUT_LAPACK=ON \
        -DNOFORTRAN=ON -DUSE_THREAD=OFF -DUSE_LOCKING=ON
}

# install_pkgconf PREFIX: as bin/pkg-config. Its own build would need make, and would take PREFIX
# for the system's, whose -I and -L it leaves out.
install_pkgconf() (
    say "Building pkgconf into ${1#"$root"/}"
    cd "$(unpack_source pkgconf "$1")" || exit
    quietly ./configure --disable-dependency-tracking
    mkdir -p "$1/bin"
    quietly cc -I. -Icli libpkgconf/*.c cli/*.c -o "$1/bin/pkg-config" \
        -DSYSTEM_INCLUDEDIR='"/usr/include"' -DSYSTEM_LIBDIR='"/usr/lib"' \
        -DPKG_DEFAULT_PATH="\"$1/lib/pkgconfig\"" -DPERSONALITY_PATH='""'
)

# install_libraries PREFIX [CMAKE_ARGUMENT...]: all that the library, tests and benchmark need.
install_libraries() {
    has_sources "${source_libraries[@]}" || fetch_sources "${source_libraries[@]}"
    install_source check "$@" -DHAVE_SUBUNIT=0 # its CMake build breaks if it finds subunit
    install_source jansson "$@" -DJANSSON_BUILD_DOCS=OFF -DJANSSON_EXAMPLES=OFF \
        -DJANSSON_WITHOUT_TESTS=ON
    install_xxhash "$1"
}
