/* The scales of O8_BATCH blocks, one in each lane. Choosing a block's scales is a long chain with
 * three divisions, which a batch then pays for once. */
#ifndef O8_CPU_BATCH_H
#define O8_CPU_BATCH_H

#include "kernels/phases/scales.h"

/* Of `count` blocks from `first` on. */
O8_FN o8_scales o8_load_batch_scales(const o8_blocks *state, const o8_formats *formats,
                                     int64_t first, int count) {
    o8_scales scales = O8_ZERO;
    if (!o8_scale_words(formats) || count == 0) return scales;
    o8_prefetch(o8_stored_scales(state, formats, first), 256);
    O8_UNROLL
    for (int lane = 0; lane < O8_BATCH; lane++) {
        o8_scales one = o8_load_scales(state, formats, first + (lane < count ? lane : 0));
        o8_mask earlier = o8_less_i(o8_iota(), o8_splat_u((uint32_t)lane));
        O8_EACH_STATE(o8_scale_words(formats),
                      scales.word[s] = o8_select_u(earlier, scales.word[s], one.word[s]));
    }
    return scales;
}

O8_FN o8_extent o8_extent_of_each(const o8_extents blocks[O8_BATCH], int s) {
    o8_u absmax[O8_BATCH];
    o8_u least_key[O8_BATCH];
    O8_UNROLL
    for (int lane = 0; lane < O8_BATCH; lane++) {
        absmax[lane] = blocks[lane].state[s].absmax;
        least_key[lane] = blocks[lane].state[s].least_key;
    }
    o8_extent extent = o8_empty_extent();
    O8_UNROLL
    for (int lane = 0; lane < O8_BATCH; lane += 4) {
        o8_mask earlier = o8_less_i(o8_iota(), o8_splat_u((uint32_t)lane));
        extent.absmax = o8_select_u(earlier, extent.absmax, o8_fold_each(absmax + lane, false));
        extent.least_key =
            o8_select_u(earlier, extent.least_key, o8_fold_each(least_key + lane, true));
    }
    return extent;
}

/* Each lane gets the extents over all lanes of its block. */
O8_FN o8_extents o8_extents_of_each(const o8_formats *formats, const o8_extents blocks[O8_BATCH]) {
    o8_extents extents = o8_empty_extents();
    O8_EACH_STATE(o8_scaled_states(formats), extents.state[s] = o8_extent_of_each(blocks, s));
    return extents;
}

O8_FN o8_u o8_broadcast(const void *lanes, int lane) { return o8_splat_u(o8_lane(lanes, lane)); }

O8_FN o8_decoders o8_broadcast_decoders(const o8_decoders *batch, int lane) {
    o8_decoders one;
    O8_EACH_STATE(O8_MAX_STATES,
                  one.state[s] = (o8_decoder){o8_broadcast(&batch->state[s].unit, lane),
                                              o8_broadcast(&batch->state[s].offset, lane),
                                              o8_broadcast(&batch->state[s].extra, lane)});
    return one;
}

O8_FN o8_encoders o8_broadcast_encoders(const o8_encoders *batch, int lane) {
    o8_encoders one;
    O8_EACH_STATE(O8_MAX_STATES, one.state[s] = (o8_encoder){
                                     o8_from_bits(o8_broadcast(&batch->state[s].gain, lane)),
                                     o8_broadcast(&batch->state[s].lowest, lane),
                                     o8_broadcast(&batch->state[s].middle, lane)});
    return one;
}

#endif
