#include "snapshot.h"

#include <stdio.h>

enum { PIECES_PER_SLOT = 7 + O8_MAX_STATES };

typedef struct piece {
    const char *name;
    snapshot_parts part;
    o8_buffer buffer;
} piece;

struct snapshot {
    int parts;
    size_t count;
    piece pieces[];
};

static o8_buffer buffer_of(array a) { return (o8_buffer){a.data, array_bytes(a)}; }

/* Where the parts lie in device memory. Pieces that were not asked for are empty. */
static snapshot *locate(const rig *r, int parts) {
    size_t count = r->count * PIECES_PER_SLOT + 1;
    snapshot *places = host_alloc(sizeof *places + count * sizeof(piece));
    places->parts = parts;
    places->count = count;
    for (size_t i = 0; i < r->count; i++) {
        const slot *s = r->slots[i];
        const piece pieces[PIECES_PER_SLOT] = {
            {"header", STATE, s->state.header},        {"history", STATE, s->state.history},
            {"weight", WEIGHTS, buffer_of(s->weight)}, {"master", WEIGHTS, buffer_of(s->master)},
            {"scales", STATE, s->state.scales},        {"values[0]", STATE, s->state.values[0]},
            {"values[1]", STATE, s->state.values[1]},  {"values[2]", STATE, s->state.values[2]},
            {"residual", STATE, s->state.residual},    {"grad", GRADS, buffer_of(s->grad)}};
        memcpy(&places->pieces[i * PIECES_PER_SLOT], pieces, sizeof pieces);
    }
    places->pieces[count - 1] =
        (piece){"step state", STEP_STATE, {r->step_state, sizeof *r->step_state}};
    for (size_t i = 0; i < count; i++)
        if (!(places->pieces[i].part & parts)) places->pieces[i].buffer.bytes = 0;
    return places;
}

snapshot *take_snapshot(const rig *r, int parts) {
    snapshot *saved = locate(r, parts);
    for (size_t i = 0; i < saved->count; i++) {
        o8_buffer *buffer = &saved->pieces[i].buffer;
        buffer->data = device_fetch(r->config.device, buffer->data, buffer->bytes);
    }
    return saved;
}

static void require_same_sizes(const snapshot *a, const snapshot *b) {
    REQUIRE_EQUAL(a->count, b->count);
    for (size_t i = 0; i < a->count; i++)
        REQUIRE(a->pieces[i].buffer.bytes == b->pieces[i].buffer.bytes, "the size of %s differs",
                a->pieces[i].name);
}

void restore_snapshot(const rig *r, const snapshot *saved) {
    const snapshot *places = locate(r, saved->parts);
    require_same_sizes(places, saved);
    for (size_t i = 0; i < saved->count; i++) {
        o8_buffer from = saved->pieces[i].buffer;
        device_write(r->config.device, places->pieces[i].buffer.data, from.data, from.bytes);
    }
}

uint64_t digest_snapshot(uint64_t digest, const snapshot *saved) {
    for (size_t i = 0; i < saved->count; i++) {
        const unsigned char *bytes = saved->pieces[i].buffer.data;
        for (size_t k = 0; k < saved->pieces[i].buffer.bytes; k++)
            digest = random_bits(&(rng){digest ^ bytes[k]});
    }
    return digest;
}

const char *first_difference(const rig *r, const snapshot *saved) {
    static char text[128];
    const snapshot *now = take_snapshot(r, saved->parts);
    require_same_sizes(now, saved);
    for (size_t i = 0; i < saved->count; i++) {
        const piece *p = &saved->pieces[i];
        const unsigned char *old = p->buffer.data, *new = now->pieces[i].buffer.data;
        if (!memcmp(old, new, p->buffer.bytes)) continue;
        size_t k = 0;
        while (old[k] == new[k]) k++;
        (void)snprintf(text, sizeof text, "tensor %zu, %s: byte %zu of %zu is 0x%02x, not 0x%02x",
                       i / PIECES_PER_SLOT, p->name, k, p->buffer.bytes, new[k], old[k]);
        return text;
    }
    return NULL;
}
