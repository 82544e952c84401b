// NVIDIA does not document this format. The layouts are those of the files that nvcc writes.
#include "driver/fatbin.hpp"

#include "error.hpp"

#include <lz4.h>
#include <zstd.h>

#include <cstring>

namespace standin {

namespace {

struct Header {
    uint32_t magic;
    uint16_t version, header_bytes;
    uint64_t body_bytes;
};

struct Entry {
    uint16_t kind, version;
    uint32_t header_bytes;
    uint64_t padded_bytes;
    uint32_t compressed_bytes, options_offset, code_version, architecture;
    uint64_t name, flags, unused, uncompressed_bytes;
};

constexpr std::string_view magic = "\x50\xed\x55\xba";
constexpr uint16_t kind_ptx = 1;
constexpr uint64_t flag_lz4 = 0x2000, flag_zstd = 0x8000;

template <class T> T read(const char *bytes) {
    T value;
    std::memcpy(&value, bytes, sizeof value);
    return value;
}

std::string contents(const Entry &entry, const char *payload) {
    if (!(entry.flags & (flag_lz4 | flag_zstd))) return {payload, entry.padded_bytes};
    std::string text(entry.uncompressed_bytes, '\0');
    const size_t bytes =
        entry.flags & flag_zstd
            ? ZSTD_decompress(text.data(), text.size(), payload, entry.compressed_bytes)
            : LZ4_decompress_safe(payload, text.data(), static_cast<int>(entry.compressed_bytes),
                                  static_cast<int>(text.size()));
    if (bytes != text.size())
        fail(CUDA_ERROR_INVALID_IMAGE, "the fatbin's PTX does not decompress");
    return text;
}

} // namespace

std::string ptx_in(const void *image, unsigned architecture) {
    const auto *start = static_cast<const char *>(image);
    if (std::strncmp(start, magic.data(), magic.size()) != 0) return start;

    const auto header = read<Header>(start);
    const char *best = nullptr, *next = start + header.header_bytes;
    for (const char *end = next + header.body_bytes; next < end;) {
        const auto entry = read<Entry>(next);
        require(entry.header_bytes >= sizeof entry, CUDA_ERROR_INVALID_IMAGE);
        if (entry.kind == kind_ptx && entry.architecture <= architecture &&
            (!best || entry.architecture > read<Entry>(best).architecture))
            best = next;
        next += entry.header_bytes + entry.padded_bytes;
    }
    if (!best) return {};
    const auto entry = read<Entry>(best);
    std::string text = contents(entry, best + entry.header_bytes);
    text.resize(std::strlen(text.c_str()));
    return text;
}

} // namespace standin
