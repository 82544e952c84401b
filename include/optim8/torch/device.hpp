// Where a call of the core runs, and how it fails. Only c10's device-generic interfaces are used,
// so a CPU-only LibTorch will do, and no CUDA header is needed.
#ifndef OPTIM8_TORCH_DEVICE_HPP
#define OPTIM8_TORCH_DEVICE_HPP

#include <optim8/optim8.h>

#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/types.h>

#include <array>
#include <cstdio>
#include <cstring>

namespace optim8::optim::detail {

// Trainers catch c10::Error, so that is what this layer throws.
inline void check(o8_status status) { TORCH_CHECK(status == O8_OK, "optim8: ", o8_last_error()); }

// How messages name a parameter.
struct Place {
    using Name = std::array<char, 64>; // made in every step, so not on the heap

    size_t group, index;

    Name name() const {
        Name text;
        std::snprintf(text.data(), text.size(), "parameter %zu of group %zu", index, group);
        return text;
    }

    friend std::ostream &operator<<(std::ostream &out, const Place &place) {
        return out << place.name().data();
    }
};

// Makes a device current for its lifetime, and describes it and its current stream to the core.
class OnDevice {
  public:
    // `cpu` has the user's choice of threads and instruction set, if any.
    explicit OnDevice(at::Device where, o8_device cpu = {}) : guard_(where) {
        if (where.is_cpu()) {
            device = cpu;
            if (device.threads == 0) device.threads = at::get_num_threads();
            return;
        }
        device.kind = O8_CUDA;
        device.index = static_cast<unsigned char>(where.index());
        stream = c10::impl::VirtualGuardImpl(where.type()).getStream(where).native_handle();
    }

    o8_device device{};
    void *stream = nullptr;

  private:
    c10::DeviceGuard guard_;
};

// Sharding and offloading free a tensor's storage by resizing it, and leave the shape as it was.
inline bool has_its_memory(const at::Tensor &tensor) {
    return tensor.numel() == 0 || tensor._is_zerotensor() ||
           tensor.storage().nbytes() >=
               at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(),
                                                tensor.element_size(), tensor.storage_offset());
}

inline at::Tensor zero_bytes(size_t count, at::Device device) {
    return at::zeros({int64_t(count)}, at::device(device).dtype(at::kByte));
}

// A C struct and a tensor of its bytes, either way. Reading waits for the device.
template <class T> at::Tensor bytes_of(T value, at::Device device) {
    return at::from_blob(&value, {sizeof value}, at::kByte).to(device, at::kByte, false, true);
}

template <class T> T read_as(const at::Tensor &bytes) {
    T value;
    TORCH_CHECK(bytes.nbytes() == sizeof value && has_its_memory(bytes), "optim8: a header is not ",
                sizeof value, " bytes");
    std::memcpy(&value, bytes.cpu().contiguous().const_data_ptr(), sizeof value);
    return value;
}

} // namespace optim8::optim::detail

#endif
