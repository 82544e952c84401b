// Named numbers and tensors in a LibTorch archive, under a version and a checksum. LibTorch's
// reader checks no sums of its own.
#ifndef OPTIM8_TORCH_RECORD_HPP
#define OPTIM8_TORCH_RECORD_HPP

#include <optim8/torch/device.hpp>

#include <c10/util/ConstexprCrc.h>
#include <torch/serialize/archive.h>

namespace optim8::optim::detail {

template <class T> using Dict = c10::Dict<std::string, T>;

struct Record {
    static constexpr int64_t version = 2;

    Dict<int64_t> integers;
    Dict<double> reals;
    Dict<at::Tensor> tensors;

    static Record read(torch::serialize::InputArchive &archive) {
        const auto part = [&](const char *key) {
            c10::IValue found;
            TORCH_CHECK(archive.try_read(key, found), "optim8: the archive has no ", key,
                        ", so it is damaged or was not saved by one of optim8's optimizers");
            return found;
        };
        const int64_t saved = part("optim8_version").toInt();
        TORCH_CHECK(saved >= 1 && saved <= version, "optim8: the archive has format version ",
                    saved, ", and this release reads versions 1 to ", version);
        Record record{part("optim8_integers").to<Dict<int64_t>>().copy(),
                      part("optim8_reals").to<Dict<double>>().copy(),
                      part("optim8_tensors").to<Dict<at::Tensor>>().copy()};
        TORCH_CHECK(part("optim8_checksum").toInt() == record.checksum(),
                    "optim8: the archive is damaged: its checksum does not match");
        return record;
    }

    void write(torch::serialize::OutputArchive &archive) const {
        archive.write("optim8_version", c10::IValue(version));
        archive.write("optim8_integers", c10::IValue(integers));
        archive.write("optim8_reals", c10::IValue(reals));
        archive.write("optim8_tensors", c10::IValue(tensors));
        archive.write("optim8_checksum", c10::IValue(checksum()));
    }

    // A c10::Dict keeps its order, also through an archive.
    int64_t checksum() const {
        std::vector<uint64_t> sums;
        const auto add = [&](const auto &dictionary) {
            for (const auto &entry : dictionary) {
                const std::string &key = entry.key();
                sums.push_back(crc(key.data(), key.size()));
                add_sums(sums, entry.value());
            }
        };
        add(integers);
        add(reals);
        add(tensors);
        return int64_t(crc(sums.data(), sums.size() * sizeof(uint64_t)));
    }

  private:
    static uint64_t crc(const void *bytes, size_t count) {
        return c10::util::crc64(static_cast<const char *>(bytes), count).checksum();
    }

    template <class Number> static void add_sums(std::vector<uint64_t> &sums, Number number) {
        sums.push_back(crc(&number, sizeof number));
    }

    // In pieces, which go to all threads if the trainer is compiled with OpenMP.
    static void add_sums(std::vector<uint64_t> &sums, const at::Tensor &tensor) {
        const at::Tensor dense = tensor.cpu().contiguous();
        const auto *bytes = static_cast<const char *>(dense.const_data_ptr());
        const size_t piece = 1 << 18, size = dense.nbytes(), first = sums.size();
        sums.resize(first + (size + piece - 1) / piece);
        at::parallel_for(0, int64_t(sums.size() - first), 1, [&](size_t begin, size_t end) {
            for (size_t i = begin; i < end; i++)
                sums[first + i] = crc(bytes + i * piece, std::min(piece, size - i * piece));
        });
        sums.insert(sums.end(), dense.sizes().begin(), dense.sizes().end());
        sums.push_back(uint64_t(dense.scalar_type()));
    }
};

// Removes the entry, so that those which nobody asked for can be found.
template <class T> T take(const Dict<T> &from, const std::string &key) {
    TORCH_CHECK(from.contains(key), "optim8: the archive has no ", key);
    T value = from.at(key);
    (void)from.erase(key);
    return value;
}

} // namespace optim8::optim::detail

#endif
