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

namespace optim8::optim::detail {

// Trainers catch c10::Error, so that is what this layer throws.
inline void check(o8_status status) { TORCH_CHECK(status == O8_OK, "optim8: ", o8_last_error()); }

inline c10::Stream current_stream(at::Device device) {
    return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

// Makes a device current for its lifetime, and describes it and its current stream to the core.
struct DeviceScope {
    // `cpu` has the user's choice of threads and instruction set, if any.
    explicit DeviceScope(at::Device where, o8_device cpu = {}) : guard(where), device(cpu) {
        if (device.threads == 0) device.threads = at::get_num_threads();
        if (where.is_cpu()) return;
        device = {O8_CUDA, static_cast<unsigned char>(where.index()), 0, O8_ISA_BEST};
        stream = current_stream(where).native_handle();
    }

    c10::DeviceGuard guard;
    o8_device device;
    void *stream = nullptr;
};

// Sharding and offloading free a tensor's storage by resizing it, and leave the shape as it was.
inline bool has_its_memory(const at::Tensor &tensor) {
    return tensor.numel() == 0 || tensor._is_zerotensor() ||
           tensor.storage().nbytes() >=
               at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(),
                                                tensor.element_size(), tensor.storage_offset());
}

// A C struct and a tensor of its bytes, either way. Reading waits for the device.
template <class T> at::Tensor bytes_of(T value, at::Device device) {
    return at::from_blob(&value, {sizeof value}, at::kByte).to(device, at::kByte, false, true);
}

template <class T> T read_as(const at::Tensor &bytes) {
    T value;
    TORCH_CHECK(bytes.nbytes() == sizeof value && has_its_memory(bytes), "optim8: a header is not ",
                sizeof value, " bytes");
    memcpy(&value, bytes.cpu().contiguous().const_data_ptr(), sizeof value);
    return value;
}

} // namespace optim8::optim::detail

#endif
