// The short sequences of simd/roots.h and their watch, beside IEEE's root and quotient.
#define O8_ON_CUDA
#include "kernels/plan.h"
#include "quant/codec.h"
#include "tests/roots.h"

#define KERNEL extern "C" __global__ __launch_bounds__(ROOTS_THREADS) void

// One thread's tallies, which it adds to the trial's when it ends.
class Claims {
  public:
    __device__ explicit Claims(const trial &of) : totals_(of.tallies) {}
    Claims(const Claims &) = delete;
    Claims &operator=(const Claims &) = delete;

    __device__ ~Claims() {
        for (int i = 0; i < CLAIM_COUNT; i++) {
            o8_atomic_add(&totals_[i].tried, own_[i].tried);
            if (!own_[i].failed) continue;
            o8_atomic_add(&totals_[i].failed, own_[i].failed);
            atomicMax(reinterpret_cast<unsigned long long *>(&totals_[i].operands),
                      own_[i].operands);
        }
    }

    __device__ void check(claim which, bool applies, bool holds, float a, float b) {
        own_[which].tried += applies;
        if (!applies || holds) return;
        own_[which].failed++;
        own_[which].operands = uint64_t{o8_bits(a)} << 32 | o8_bits(b);
    }

  private:
    tally *totals_;
    tally own_[CLAIM_COUNT]{};
};

O8_FN uint32_t thread_number() { return blockIdx.x * ROOTS_THREADS + threadIdx.x; }

// An odd factor takes 2^23 threads in a row to all mantissas, and a few to scattered ones.
O8_FN uint32_t own_mantissa() {
    uint32_t thread = thread_number();
    return (thread < END_MANTISSAS ? thread - END_MANTISSAS / 2 : thread * 0x9e3779b1U) % MANTISSAS;
}

O8_FN bool same(float a, float b) { return o8_bits(a) == o8_bits(b); }
O8_FN bool within(float x, float low, float high) { return x >= low && x <= high; }

// x / (sqrt(square) + eps), as the rules take it.
O8_FN void check_watch(Claims &claims, float x, float square, float eps) {
    o8_watch watch = o8_new_watch();
    float root = o8_root(&watch, square);
    float quotient = o8_quotient(&watch, x, root, eps);
    bool in_range = o8_stayed_in_range(&watch, eps);
    bool exact = same(root, sqrtf(square)) && same(quotient, x / (sqrtf(square) + eps));
    bool ordinary = (x == 0 || within(fabsf(x), 0x1p-99F, 0x1p60F)) && eps <= 0x1p23F &&
                    (same(square, 0) || within(square, 0x1p-96F, 0x1p46F));
    float divisor = square == 0 ? eps : square;
    claims.check(FLAGGED, !exact, !in_range, x, divisor);
    claims.check(PASSED, ordinary, in_range, x, divisor);
}

KERNEL check_roots(trial given) {
    Claims claims(given);
    for (uint32_t sign_and_exponent = 0; sign_and_exponent < 512; sign_and_exponent++) {
        float x = o8_from_bits(sign_and_exponent << 23 | own_mantissa());
        claims.check(EXACT, x == 0 || within(x, 0x1p-100F, FLT_MAX),
                     same(o8_short_root(x), sqrtf(x)), x, 0);
        check_watch(claims, 1, x, O8_SMALLEST_EPS);
        // A quotient that underflows goes wrong only at a tie, such as 1.5 times the least float.
        check_watch(claims, sqrtf(x) * 0x3p-75F * 0x1p-75F, x, O8_SMALLEST_EPS);
    }
}

O8_FN uint32_t draw(uint64_t &state) {
    state = state * 6364136223846793005U + 1442695040888963407U;
    return state >> 32;
}

// Half of them are at the ends of the sequence's range, of the watch's, and of the floats'.
O8_FN uint32_t draw_exponent(uint64_t &state) {
    static const uint8_t ends[] = {0,   1,   26,  27,  28,  67,  68,  127,
                                   150, 151, 152, 194, 195, 252, 254, 255};
    uint32_t bits = draw(state) >> 16;
    return bits & 256 ? bits % 256 : ends[bits % 16];
}

// The mantissa whose quotient by `denominator` lies about `distance` 2^-49 from the middle between
// two floats, which is as near as a quotient can come. `distance` is odd.
O8_FN uint32_t hard_mantissa(uint32_t denominator, int distance) {
    uint32_t whole = denominator | MANTISSAS;
    uint32_t odd = whole;
    while (odd % 2 == 0) odd /= 2;
    uint32_t inverse = odd; // modulo 2^32, by Newton's method
    for (int i = 0; i < 4; i++) inverse *= 2 - odd * inverse;
    uint32_t middle = inverse * distance % (1U << 24) | 1U << 24;
    return o8_bits(static_cast<float>(uint64_t{middle} * whole)) % MANTISSAS;
}

O8_FN uint32_t draw_mantissa(uint64_t &state, uint32_t denominator) {
    uint32_t bits = draw(state);
    int near = static_cast<int>(bits >> 8 & 7) - 4;
    switch (bits >> 29) {
    case 0: return static_cast<uint32_t>(near) % MANTISSAS;
    case 1: return (denominator + near) % MANTISSAS;
    case 2:
    case 3: return bits % MANTISSAS;
    default: return hard_mantissa(denominator, 2 * near + 1);
    }
}

KERNEL check_quotients(trial given) {
    Claims claims(given);
    const uint32_t mantissa = own_mantissa();
    uint64_t state = thread_number();
    for (uint32_t i = 0; i < given.numerators; i++) {
        float b = o8_from_bits(draw_exponent(state) << 23 | mantissa);
        uint32_t magnitude = draw_exponent(state) << 23;
        magnitude |= draw_mantissa(state, mantissa);
        float a = o8_from_bits(i << 31 | (i < 2 ? 0 : magnitude));
        bool moderate = b >= 0x1p-126F && b < 0x1p126F &&
                        (a == 0 || (within(fabsf(a), 0x1p-100F, FLT_MAX) &&
                                    within(fabsf(a / b), 0x1p-125F, 0x1p127F)));
        claims.check(EXACT, moderate, same(o8_moderate_quotient(a, b), a / b), a, b);
        if (within(b, O8_SMALLEST_EPS, FLT_MAX)) check_watch(claims, a, 0, b);
        check_watch(claims, a, b, i & 2 ? O8_SMALLEST_EPS : 1e-8F);
    }
}

// Each thread takes one top of 16 bits, and one step of the range code.
KERNEL check_scales(trial given) {
    Claims claims(given);
    const o8_scale scale = {thread_number() << 16, thread_number() * 16};
    const float top = o8_from_bits(scale.top);
    const float ranges[] = {127, o8_curve_of(O8_CODE_COMPANDED).range, O8_DEEP_RANGE,
                            o8_curve_of(O8_CODE_COMPANDED16).range};
    for (float range : ranges)
        claims.check(EXACT, within(top, O8_SMALLEST_ABSMAX, FLT_MAX),
                     same(o8_encoder_to(range, scale).gain, range / top), range, top);

    const float step = o8_to_float(scale.step);
    const float shade = 1 - 0x1p-22F;
    claims.check(EXACT, true, same(o8_range_encoder(scale).gain, shade / fmaxf(step, 1)), shade,
                 step);

    // The grid follows its values by a quotient of integers, often a whole one or nearly.
    uint64_t state = thread_number();
    for (uint32_t i = 0; i < given.numerators; i++) {
        uint32_t bits = draw(state);
        float b = o8_to_float(scale.step | 8);
        float a = o8_to_float(i % 2 ? bits : ((bits >> 23) - 256) * (scale.step | 8) + i % 3 - 1);
        claims.check(EXACT, true, same(o8_moderate_quotient(a, b), a / b), a, b);
    }
}
