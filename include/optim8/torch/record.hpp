// Named numbers and tensors in a LibTorch archive, under a version and a checksum. LibTorch's
// reader checks no sums of its own.
#ifndef OPTIM8_TORCH_RECORD_HPP
#define OPTIM8_TORCH_RECORD_HPP

#include <optim8/torch/device.hpp>

#include <c10/util/ConstexprCrc.h>
#include <torch/serialize/archive.h>

namespace optim8::optim::detail {

class Record {
  public:
    static constexpr int64_t version = 2;

    Record() = default;

    explicit Record(torch::serialize::InputArchive &archive) {
        const auto part = [&](const char *key) {
            c10::IValue found;
            TORCH_CHECK(archive.try_read(key, found), "optim8: the archive has no ", key,
                        ", so it is damaged or was not saved by one of optim8's optimizers");
            return found;
        };
        const int64_t saved = part("optim8_version").toInt();
        TORCH_CHECK(saved >= 1 && saved <= version, "optim8: the archive has format version ",
                    saved, ", and this release reads versions 1 to ", version);
        integers_ = part("optim8_integers").to<decltype(integers_)>();
        reals_ = part("optim8_reals").to<decltype(reals_)>();
        tensors_ = part("optim8_tensors").to<decltype(tensors_)>();
        TORCH_CHECK(part("optim8_checksum").toInt() == checksum(),
                    "optim8: the archive is damaged: its checksum does not match");
    }

    void write(torch::serialize::OutputArchive &archive) const {
        archive.write("optim8_version", c10::IValue(version));
        archive.write("optim8_integers", c10::IValue(integers_));
        archive.write("optim8_reals", c10::IValue(reals_));
        archive.write("optim8_tensors", c10::IValue(tensors_));
        archive.write("optim8_checksum", c10::IValue(checksum()));
    }

    // A tensor is copied: the archive may be written out later, or by another thread, and a step in
    // between would make it contradict its checksum.
    template <class T> void put(const std::string &key, const T &value) {
        if constexpr (std::is_same_v<T, at::Tensor>)
            tensors_.insert(key, value.to(at::kCPU, value.scalar_type(), false, true));
        else if constexpr (std::is_same_v<T, double>)
            reals_.insert(key, value);
        else
            integers_.insert(key, static_cast<int64_t>(value));
    }

    template <class T> void get(const std::string &key, T &value) const {
        if constexpr (std::is_same_v<T, at::Tensor>)
            value = find(tensors_, key);
        else if constexpr (std::is_same_v<T, double>)
            value = find(reals_, key);
        else
            value = static_cast<T>(find(integers_, key));
    }

    int64_t integer(const std::string &key) const { return find(integers_, key); }
    bool has(const std::string &key) const { return tensors_.contains(key); }

  private:
    template <class T>
    static T find(const c10::Dict<std::string, T> &from, const std::string &key) {
        TORCH_CHECK(from.contains(key), "optim8: the archive has no ", key);
        return from.at(key);
    }

    static uint64_t crc(const void *bytes, size_t count) {
        return c10::util::crc64(static_cast<const char *>(bytes), count).checksum();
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

    // A c10::Dict keeps its order, also through an archive.
    int64_t checksum() const {
        std::vector<uint64_t> sums;
        const auto add = [&](const auto &dictionary) {
            for (const auto &entry : dictionary) {
                const std::string &key = entry.key();
                const auto &value = entry.value();
                sums.push_back(crc(key.data(), key.size()));
                if constexpr (std::is_arithmetic_v<std::decay_t<decltype(value)>>)
                    sums.push_back(crc(&value, sizeof value));
                else
                    add_sums(sums, value);
            }
        };
        add(integers_);
        add(reals_);
        add(tensors_);
        return int64_t(crc(sums.data(), sums.size() * sizeof(uint64_t)));
    }

    c10::Dict<std::string, int64_t> integers_;
    c10::Dict<std::string, double> reals_;
    c10::Dict<std::string, at::Tensor> tensors_;
};

} // namespace optim8::optim::detail

#endif
