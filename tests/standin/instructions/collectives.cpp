// What lanes do together. Slot 0 is the mask, and when a handler runs those lanes are the active
// ones.
#include "instructions/instructions.hpp"
#include "instructions/lanewise.hpp"

#include <algorithm>

namespace standin {

namespace {

// The mask is the last of `count` operands.
Slot take_mask(Statement &s, size_t count) {
    if (!s.take("sync")) refuse_ptx("expected .sync");
    s.expect_operands(count);
    return s.source<Mask>(count - 1);
}

void emit_collective(Statement &s, Handler run, std::initializer_list<Slot> slots) {
    s.builder.emit(run, slots).flow = Flow::collective;
}

enum class Shuffle { up, down, butterfly, index };

template <Shuffle mode> void run_shuffle(Warp &warp, const Instruction &instruction) {
    const auto &[mask, result, in_range, value, distance, limits] = instruction.slots;
    const uint32_t *values = warp.lanes<uint32_t>(value), *b = warp.lanes<uint32_t>(distance),
                   *c = warp.lanes<uint32_t>(limits);
    int sources[warp_size];
    uint32_t valid[warp_size];
    for (int lane = 0; lane < static_cast<int>(warp_size); lane++) {
        const int step = b[lane] & 31, segment = c[lane] >> 8 & 31;
        const int bound = (lane & segment) | (c[lane] & 31 & ~segment);
        const int source = mode == Shuffle::up          ? lane - step
                           : mode == Shuffle::down      ? lane + step
                           : mode == Shuffle::butterfly ? lane ^ step
                                                        : (lane & segment) | (step & ~segment);
        valid[lane] = mode == Shuffle::up ? source >= bound : source <= bound;
        sources[lane] = valid[lane] ? source : lane;
    }
    warp.assign<uint32_t>(result, [&, members = warp.active](unsigned lane) {
        const uint32_t offered = values[sources[lane]];
        return members >> sources[lane] & 1 ? offered : junk * 0x01010101U;
    });
    warp.assign<bool>(in_range, [&](unsigned lane) { return valid[lane] != 0; });
}

void shuffle(Statement &s) {
    expect_type(s, "b32");
    const Handler run = s.take("up")     ? run_shuffle<Shuffle::up>
                        : s.take("down") ? run_shuffle<Shuffle::down>
                        : s.take("bfly") ? run_shuffle<Shuffle::butterfly>
                        : s.take("idx")  ? run_shuffle<Shuffle::index>
                                         : nullptr;
    if (!run) refuse_ptx("unknown mode");
    const auto [result, in_range] = s.destinations();
    emit_collective(s, run,
                    {take_mask(s, 5), s.target<uint32_t>(result), s.target<bool>(in_range),
                     s.source<uint32_t>(1), s.source<uint32_t>(2), s.source<uint32_t>(3)});
}

template <class Count> void vote_as(Statement &s, Count count) {
    using Result = decltype(count(0, 0));
    static const Count shared = count;
    emit_collective(s,
                    [](Warp &warp, const Instruction &instruction) {
                        const Result result =
                            shared(warp.where_true(instruction.slots[2]), warp.active);
                        warp.assign<Result>(instruction.slots[1], [=](unsigned) { return result; });
                    },
                    {take_mask(s, 3), s.target<Result>(0), s.source<bool>(1)});
}

void vote(Statement &s) {
    const bool is_ballot = s.take("ballot");
    expect_type(s, is_ballot ? "b32" : "pred");
    if (is_ballot) return vote_as(s, [](Mask ayes, Mask) { return ayes; });
    if (s.take("any")) return vote_as(s, [](Mask ayes, Mask) { return ayes != 0; });
    if (s.take("all")) return vote_as(s, [](Mask ayes, Mask all) { return ayes == all; });
    if (!s.take("uni")) refuse_ptx("unknown mode");
    vote_as(s, [](Mask ayes, Mask all) { return ayes == 0 || ayes == all; });
}

template <class T, class Combine> void reduce_as(Statement &s, Combine combine) {
    static const Combine shared = combine;
    emit_collective(s,
                    [](Warp &warp, const Instruction &instruction) {
                        const uint32_t *values = warp.lanes<T>(instruction.slots[2]);
                        T total = from_word<T>(values[first_lane(warp.active)]);
                        each_lane(warp.active & (warp.active - 1), [&](unsigned lane) {
                            total = shared(total, from_word<T>(values[lane]));
                        });
                        warp.assign<T>(instruction.slots[1], [=](unsigned) { return total; });
                    },
                    {take_mask(s, 3), s.target<T>(0), s.source<T>(1)});
}

template <class T> void reduce_integers(Statement &s) {
    if (s.take("min")) return reduce_as<T>(s, [](T a, T b) { return std::min(a, b); });
    if (s.take("max")) return reduce_as<T>(s, [](T a, T b) { return std::max(a, b); });
    if (s.take("and")) return reduce_as<T>(s, [](T a, T b) { return a & b; });
    if (s.take("or")) return reduce_as<T>(s, [](T a, T b) { return a | b; });
    if (s.take("xor")) return reduce_as<T>(s, [](T a, T b) { return a ^ b; });
    if (!s.take("add")) refuse_ptx("unknown operation");
    reduce_as<T>(s, [](T a, T b) -> T { return to_word(a) + to_word(b); });
}

void reduce(Statement &s) {
    if (s.take("s32")) return reduce_integers<int32_t>(s);
    if (!s.take("u32")) expect_type(s, "b32");
    reduce_integers<uint32_t>(s);
}

void barrier(Statement &s) {
    if (s.take("warp"))
        return emit_collective(s,
                               [](Warp &warp, const Instruction &) {
                                   if (warp.active == warp.live)
                                       warp.grid.history.pass_warp_barrier();
                               },
                               {take_mask(s, 1)});
    s.take("cta");
    s.take("aligned");
    take_mask(s, 1); // the barrier's number: all threads must be at the same instruction anyway
    s.builder.emit(Flow::barrier, {});
    s.builder.program.has_barrier = true;
}

} // namespace

bool decode_collective(Statement &s) {
    return decode_among(s, {{"shfl", shuffle},
                            {"vote", vote},
                            {"redux", reduce},
                            {"bar", barrier},
                            {"barrier", barrier}});
}

} // namespace standin
