#include "machine/warp.hpp"

#include "error.hpp"

#include <algorithm>

namespace standin {

void Warp::start(unsigned thread, Mask present) {
    first_thread = thread;
    live = present;
    groups.assign(1, {grid.program.code.data(), present, false});
    local.assign(size_t{grid.program.local_bytes} * warp_size, junk);
}

// Groups are kept in the order of the code.
void Warp::park(const Instruction *at, Mask mask, bool waits) {
    if (!mask) return;
    const auto place = std::find_if(groups.begin(), groups.end(),
                                    [at](const Group &group) { return group.at >= at; });
    if (place != groups.end() && place->at == at)
        *place = {at, place->lanes | mask, false};
    else
        groups.insert(place, {at, mask, waits});
}

// Activates the hindmost lanes that can run, so that they catch up with the next ones at `meeting`.
const Instruction *Warp::resume(const Instruction *&meeting) {
    auto group =
        std::find_if(groups.begin(), groups.end(), [](const Group &g) { return !g.waits; });
    if (group == groups.end()) report_divergence();
    const Instruction *at = group->at;
    active = group->lanes;
    group = groups.erase(group);
    meeting = group == groups.end() ? nullptr : group->at;
    return at;
}

// False if lanes are missing.
bool Warp::run_collective(const Instruction &instruction) {
    const Mask *members = lanes<Mask>(instruction.slots[0]);
    const Mask arrived = active;
    if (where([&](unsigned lane) { return (members[lane] & ~arrived) != 0; })) return false;
    for (Mask left = arrived; left; left &= ~active) {
        const Mask team = members[current_lane = first_lane(left)];
        active = left;
        if (where([&](unsigned lane) { return members[lane] == team; }) != team)
            fail(CUDA_ERROR_ILLEGAL_INSTRUCTION, "divergence: the lanes that pass the mask ",
                 Hex{team}, " are not the ones that it names");
        active = team;
        instruction.run(*this, instruction);
        if (team == live) grid.history.pass_collective();
    }
    active = arrived;
    return true;
}

void Warp::report_divergence() {
    const Group &stuck = groups.front();
    current = stuck.at;
    current_lane = first_lane(stuck.lanes);
    Mask wanted = current->flow == Flow::barrier ? live : 0;
    if (!wanted)
        each_lane(stuck.lanes,
                  [&](unsigned lane) { wanted |= lanes<Mask>(current->slots[0])[lane]; });
    const unsigned missing = first_lane(wanted & ~stuck.lanes);
    for (const Group &group : groups)
        if (group.lanes & lane_bit[missing])
            fail(CUDA_ERROR_ILLEGAL_INSTRUCTION, "divergence: lane ", missing,
                 " waits elsewhere, at `", grid.program.source[group.at - grid.program.code.data()],
                 "`");
    fail(CUDA_ERROR_ILLEGAL_INSTRUCTION, "divergence: lane ", missing,
         " has exited or was never launched");
}

const Instruction *Warp::run() {
    grid.history.begin_warp();
    const Instruction *const code = grid.program.code.data();
    while (live) {
        const Instruction *meeting = nullptr, *at = resume(meeting);
        for (;;) {
            for (; at->flow == Flow::next && at != meeting; at++) at->run(*this, *(current = at));
            current = at;
            if (at == meeting) {
                park(at, active, false);
            } else if (at->flow == Flow::branch) {
                const Mask taken = where_true(at->slots[0]) ^ (at->negated ? active : 0);
                if (taken == 0 || (taken == active && groups.empty())) {
                    at = taken ? code + at->immediate : at + 1;
                    continue;
                }
                park(code + at->immediate, taken, false);
                park(at + 1, active & ~taken, false);
            } else if (at->flow == Flow::exit) {
                live &= ~active;
                for (Group &group : groups) group.waits = false; // a barrier may be complete now
            } else if (at->flow == Flow::barrier && active == live) {
                park(at + 1, active, false);
                return at;
            } else if (at->flow == Flow::collective && run_collective(*at)) {
                at++;
                continue;
            } else {
                park(at, active, true);
            }
            break;
        }
    }
    return nullptr;
}

} // namespace standin
