# shellcheck shell=bash disable=SC2034,SC2154 # root is lib.sh's
# Building for Windows, and running the results under Wine. Source it after lib.sh.

windows_toolchain=$root/cmake/windows.cmake

need_mingw() { need_packages gcc-mingw-w64-x86-64-posix g++-mingw-w64-x86-64-posix; }

# Exports what Wine needs to run in a prefix of its own, with no windows, menus or downloads.
start_wine() {
    need_packages wine wine64
    export WINEPREFIX=$root/build/wine WINEDEBUG=-all LC_ALL=C.UTF-8 DISPLAY=
    export WINEDLLOVERRIDES="mscoree,mshtml,winemenubuilder.exe,winedbg.exe="
    [[ ! -d $WINEPREFIX ]] || return 0
    mkdir -p "$WINEPREFIX"
    wine winecfg -v win10 &>/dev/null || die "could not set up $WINEPREFIX"
}

# install_nvcuda STANDIN_FOLDER: gives Wine an nvcuda.dll that calls that folder's libcuda.so.1.
install_nvcuda() {
    need_packages wine64-tools libwine-dev
    local folder=$root/build/nvcuda functions
    mkdir -p "$folder"
    functions=$(nm -D --defined-only -j "$1/libcuda.so.1" | grep '^cu')
    sed -E 's/.+/@ stdcall &() forward_&/' <<<"$functions" >"$folder/nvcuda.spec"
    cc -O2 -fPIC -c "$root/tests/windows/nvcuda.c" -o "$folder/nvcuda.o" \
        -DFUNCTIONS="$(sed -E 's/.+/FORWARD(&)/' <<<"$functions" | paste -sd ' ')"
    quietly winegcc -m64 -shared "$folder"/nvcuda.{spec,o} -o "$folder/nvcuda.dll.so" \
        -L"$1" -lcuda -Wl,-rpath,"$1"
    ln -sf "$folder/nvcuda.dll.so" "$WINEPREFIX/drive_c/windows/system32/nvcuda.dll"
}

remove_nvcuda() { rm -f "$WINEPREFIX/drive_c/windows/system32/nvcuda.dll"; }
