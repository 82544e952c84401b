// All that an optimizer saves, apart from any optimizer. Loading builds one of these first, so a
// load that fails has changed nothing.
#ifndef OPTIM8_TORCH_SNAPSHOT_HPP
#define OPTIM8_TORCH_SNAPSHOT_HPP

#include <optim8/torch/options.hpp>
#include <optim8/torch/record.hpp>

namespace optim8::optim::detail {

struct Snapshot {
    struct Group {
        o8_options options;
        std::vector<std::optional<ParamState>> states; // each one fits the options
    };

    o8_config config;
    o8_step_state step_state;
    std::vector<Group> groups;
};

inline void put_state(Record &record, const std::string &key, const ParamState &state) {
    const Layout &layout = state.layout();
    record.put(key + "dtype", layout.dtype);
    record.put(key + "dim", layout.sizes.size());
    for (size_t i = 0; i < layout.sizes.size(); i++) {
        record.put(c10::str(key, "size", i), layout.sizes[i]);
        record.put(c10::str(key, "order", i), layout.order[i]);
    }
    state.each_buffer(
        [&](const char *name, const at::Tensor &bytes) { record.put(key + name, bytes); });
    if (state.idle_momentum.defined()) record.put(key + "idle_momentum", state.idle_momentum);
}

inline Layout get_layout(const Record &record, const std::string &key) {
    Layout layout;
    record.get(key + "dtype", layout.dtype);
    for (int64_t i = 0, dim = record.integer(key + "dim"); i < dim; i++) {
        layout.sizes.push_back(record.integer(c10::str(key, "size", i)));
        layout.order.push_back(record.integer(c10::str(key, "order", i)));
    }
    for (int64_t dim = 0; dim < int64_t(layout.order.size()); dim++)
        TORCH_CHECK(std::count(layout.order.begin(), layout.order.end(), dim) == 1,
                    "optim8: the archive's ", key, "order is no order of dimensions");
    return layout;
}

// The tensors are copied, since one archive may be loaded into two optimizers.
inline ParamState get_state(const Record &record, const std::string &key,
                            const o8_options &options) {
    ParamState state(get_layout(record, key), options, at::kMeta);
    state.each_buffer([&](const char *name, at::Tensor &bytes) {
        const size_t needed = bytes.nbytes();
        record.get(key + name, bytes);
        TORCH_CHECK(bytes.scalar_type() == at::kByte && bytes.nbytes() == needed,
                    "optim8: the archive's ", key, name, " is not ", needed, " bytes");
        bytes = bytes.clone();
    });
    if (record.has(key + "idle_momentum")) record.get(key + "idle_momentum", state.idle_momentum);
    return state;
}

inline Record record_of(const Snapshot &snapshot, o8_rule rule) {
    Record record;
    record.put("rule", rule);
    each_setting([&](const char *name, auto field) { record.put(name, snapshot.config.*field); });
    record.put("step_state", bytes_of(snapshot.step_state, at::kCPU));
    record.put("groups", snapshot.groups.size());
    for (size_t g = 0; g < snapshot.groups.size(); g++) {
        const Snapshot::Group &group = snapshot.groups[g];
        each_option([&](const char *name, auto field) {
            record.put(c10::str(g, "/", name), group.options.*field);
        });
        record.put(c10::str(g, "/parameters"), group.states.size());
        for (size_t i = 0; i < group.states.size(); i++)
            if (const auto &state = group.states[i])
                put_state(record, c10::str(g, "/", i, "/"), *state);
    }
    return record;
}

inline void require_same_count(size_t saved, size_t own, const std::string &what) {
    TORCH_CHECK(saved == own, "optim8: the saved optimizer has ", saved, " ", what,
                ", and this one has ", own);
}

// Overwrites what is saved, and leaves what is not: the pointers, the threads and the callback.
inline void read_into(Snapshot &snapshot, const Record &record, o8_rule rule) {
    const int64_t saved = record.integer("rule");
    const bool known = saved >= 0 && saved < O8_RULE_COUNT;
    TORCH_CHECK(saved == rule, "optim8: the archive is of ",
                known ? o8_rule_name(o8_rule(saved)) : "an unknown rule", ", not of ",
                o8_rule_name(rule));
    each_setting([&](const char *name, auto field) { record.get(name, snapshot.config.*field); });
    at::Tensor step_state;
    record.get("step_state", step_state);
    snapshot.step_state = read_as<o8_step_state>(step_state);
    require_same_count(record.integer("groups"), snapshot.groups.size(), "parameter groups");
    for (size_t g = 0; g < snapshot.groups.size(); g++) {
        Snapshot::Group &group = snapshot.groups[g];
        each_option([&](const char *name, auto field) {
            record.get(c10::str(g, "/", name), group.options.*field);
        });
        require_same_count(record.integer(c10::str(g, "/parameters")), group.states.size(),
                           c10::str("parameters in group ", g));
        for (size_t i = 0; i < group.states.size(); i++)
            if (const std::string key = c10::str(g, "/", i, "/"); record.has(key + "header"))
                group.states[i] = get_state(record, key, group.options);
    }
}

} // namespace optim8::optim::detail

#endif
