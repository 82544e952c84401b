// One parameter's state, in ordinary tensors. It follows the parameter to another device, layout or
// dtype, and its group to another width or codec.
#ifndef OPTIM8_TORCH_STATE_HPP
#define OPTIM8_TORCH_STATE_HPP

#include <optim8/torch/layout.hpp>

#include <torch/optim/optimizer.h>

#include <array>
#include <map>

namespace optim8::optim {
namespace detail {

// State does not depend on the lr, which a schedule that has ended may leave under zero.
inline o8_options without_lr(o8_options options) {
    options.lr = 0;
    return options;
}

} // namespace detail

// State arrays by name, in the parameter's shape: as Float, or as Double for a Double parameter.
using Moments = std::map<std::string, at::Tensor>;

// What Optimizer::state() holds for each parameter that has had a gradient.
class ParamState : public torch::optim::OptimizerCloneableParamState<ParamState> {
  public:
    // The buffers of o8_state, as bytes. Those that the state does not have are undefined.
    at::Tensor header, scales, residual, history;
    std::array<at::Tensor, O8_MAX_STATES> values;

    // While momentum is zero, the buffer from before, which torch.optim also comes back to.
    at::Tensor idle_momentum;

    ParamState(const detail::Layout &layout, const o8_options &options, at::Device device)
        : layout_(layout), options_(detail::without_lr(options)),
          description_(describe(layout, options)) {
        each_buffer(*this, description_, [&](const char *, at::Tensor &tensor, o8_buffer buffer) {
            if (buffer.bytes) tensor = detail::zero_bytes(buffer.bytes, device);
        });
    }

    int bits() const { return description_.bits; }
    const detail::Layout &layout() const { return layout_; }

    size_t bytes() const {
        size_t sum = idle_momentum.defined() ? idle_momentum.nbytes() : 0;
        each_buffer([&](const char *, const at::Tensor &tensor) { sum += tensor.nbytes(); });
        return sum;
    }

    // Waits for the device.
    int64_t step() const { return detail::read_as<o8_state_header>(header).step; }

    // Decoded copies.
    Moments moments() const {
        Moments found;
        if (idle_momentum.defined()) found[momentum_name] = idle_momentum.clone();
        float *arrays[O8_MAX_STATES] = {};
        for (int s = 0; s < description_.count; s++) {
            at::Tensor &moment = found[description_.names[s]] = layout_.empty(moment_options());
            if (bits() == 8)
                arrays[s] = moment.data_ptr<float>();
            else if (values[s].defined())
                moment.copy_(shaped(values[s], moment.scalar_type()));
        }
        if (bits() == 8) {
            with_param([&](const detail::OnDevice &on, const o8_param &param) {
                return o8_state_to_f32(on.device, &param, arrays, on.stream);
            });
        }
        return found;
    }

    // Encodes these moments, of which the missing ones are zero. Waits for the device.
    void assign(Moments given, int64_t steps) {
        std::array<at::Tensor, O8_MAX_STATES> dense;
        const float *arrays[O8_MAX_STATES] = {};
        for (int s = 0; s < description_.count; s++) {
            dense[s] = layout_.empty(moment_options()).zero_();
            if (auto moment = given.extract(description_.names[s])) dense[s].copy_(moment.mapped());
            if (bits() != 64)
                arrays[s] = dense[s].data_ptr<float>();
            else if (values[s].defined())
                shaped(values[s], at::kDouble).copy_(dense[s]);
        }
        if (bits() == 64) {
            auto fields = detail::read_as<o8_state_header>(header);
            fields.step = steps;
            header = detail::bytes_of(fields, header.device());
        } else {
            with_param([&](const detail::OnDevice &on, const o8_param &param) {
                return o8_state_from_f32(on.device, &param, arrays, steps, on.stream);
            });
        }
        const auto idle = given.extract(momentum_name);
        idle_momentum = idle ? idle.mapped().to(moment_options(), false, true) : at::Tensor();
    }

    // Makes it the state for these, and replaces, never writes, the tensors that change. Nearly
    // always there is nothing to do.
    void fit(const detail::Layout &layout, const o8_options &options, at::Device device,
             detail::Place place) {
        TORCH_CHECK(layout.sizes == layout_.sizes, "optim8: ", place, " has shape ", layout.sizes,
                    ", but its state is for shape ", layout_.sizes);
        TORCH_CHECK(options.amsgrad == options_.amsgrad && options.centered == options_.centered,
                    "optim8: ", place, " has state, so amsgrad and centered cannot change");
        if (header.device() != device) move_to(device);
        const o8_state needed = describe(layout, options);
        const bool same_order = layout.order == layout_.order;
        const bool same_arrays = same_order && needed.bits == bits() &&
                                 needed.codec == description_.codec &&
                                 needed.count == description_.count;
        const bool same_residual =
            layout.dtype == layout_.dtype && needed.residual.bytes == description_.residual.bytes;
        if (same_arrays && same_residual && needed.history.bytes == description_.history.bytes) {
            options_ = detail::without_lr(options);
            return;
        }

        ParamState fitted(layout, options, device);
        fitted.header.copy_(header);
        if (same_arrays)
            std::tie(fitted.values, fitted.scales, fitted.idle_momentum) =
                std::tie(values, scales, idle_momentum);
        else
            fitted.assign(moments(), starts_first_buffer(needed) ? 0 : step());
        if (same_residual && residual.defined()) {
            const bool wide = options.rounding == O8_ROUND_RESIDUAL16;
            const at::ScalarType word = wide ? at::kShort : at::kByte;
            fitted.shaped(fitted.residual, word).copy_(shaped(residual, word));
        }
        if (history.defined() && fitted.history.defined()) fitted.history = history;
        *this = std::move(fitted);
    }

    // Refuses values that no step could have written. Waits for the device.
    void check_values(detail::Place place) const {
        const detail::Place::Name name = place.name();
        with_param(
            [&](const detail::OnDevice &on, const o8_param &param) {
                return o8_state_check(on.device, &param, on.stream);
            },
            name.data());
        TORCH_CHECK(
            !idle_momentum.defined() || (idle_momentum.sizes() == at::IntArrayRef(layout_.sizes) &&
                                         idle_momentum.isfinite().all().item<bool>()),
            "optim8: ", place, " has an idle_momentum of another shape, or that is not finite");
    }

    // For the core, with the tensors' present addresses.
    o8_state bind() const {
        o8_state state = description_;
        each_buffer(
            *this, state, [&](const char *name, const at::Tensor &tensor, o8_buffer &buffer) {
                if (!buffer.bytes) return;
                TORCH_CHECK(tensor.defined() && tensor.nbytes() == buffer.bytes &&
                                tensor.is_contiguous() && tensor.device() == header.device() &&
                                detail::has_its_memory(tensor),
                            "optim8: the state's ", name, " must be ", buffer.bytes,
                            " dense bytes on the header's device");
                buffer.data = tensor.data_ptr();
            });
        return state;
    }

    // Calls visit(name, tensor) for the buffers that it has.
    template <class Visit> void each_buffer(Visit visit) { each_used(*this, visit); }
    template <class Visit> void each_buffer(Visit visit) const { each_used(*this, visit); }

  private:
    static constexpr const char *momentum_name = "momentum_buffer";

    static o8_state describe(const detail::Layout &layout, const o8_options &options) {
        const o8_tensor tensor = layout.describe();
        const o8_options timeless = detail::without_lr(options);
        o8_state state;
        detail::check(o8_state_describe(&state, &tensor, &timeless));
        return state;
    }

    template <class Self, class State, class Visit>
    static void each_buffer(Self &self, State &state, Visit visit) {
        visit("header", self.header, state.header);
        visit("scales", self.scales, state.scales);
        visit("residual", self.residual, state.residual);
        visit("history", self.history, state.history);
        for (int s = 0; s < state.count; s++)
            visit(state.names[s], self.values[s], state.values[s]);
    }

    template <class Self, class Visit> static void each_used(Self &self, Visit visit) {
        each_buffer(self, self.description_, [&](const char *name, auto &tensor, o8_buffer buffer) {
            if (buffer.bytes) visit(name, tensor);
        });
    }

    void move_to(at::Device device) {
        ParamState moved = *this;
        moved.each_buffer([&](const char *, at::Tensor &tensor) { tensor = tensor.to(device); });
        if (idle_momentum.defined()) moved.idle_momentum = idle_momentum.to(device);
        *this = std::move(moved);
    }

    // SGD's first buffer is the gradient, undamped, and the core knows that step by its count.
    bool starts_first_buffer(const o8_state &needed) const {
        return description_.count == 0 && needed.count > 0 && !idle_momentum.defined();
    }

    at::TensorOptions moment_options() const {
        return header.options().dtype(bits() == 64 ? at::kDouble : at::kFloat);
    }

    at::Tensor shaped(const at::Tensor &buffer, at::ScalarType type) const {
        return buffer.view(type).as_strided(layout_.sizes, layout_.strides());
    }

    template <class Call> void with_param(Call call, const char *name = nullptr) const {
        const o8_state state = bind();
        o8_tensor tensor = layout_.describe();
        tensor.name = name;
        tensor.weight = state.header.data; // must be set, though converting state never reads it
        detail::check(call(detail::OnDevice(header.device()), {&tensor, &options_, &state}));
    }

    detail::Layout layout_;
    o8_options options_;
    o8_state description_;
};

} // namespace optim8::optim

#endif
