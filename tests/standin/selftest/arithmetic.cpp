// Single instructions, against values that follow from the PTX ISA and IEEE 754, and the 16-bit
// formats against the host code in NVIDIA's headers.
#include "selftest.hpp"

#include <cuda_bf16.h>
#include <cuda_fp16.h>

namespace {

// The result is in whichever of p, h, d and D (1, 16, 32 and 64 bits) the PTX sets.
const struct Example {
    const char *ptx;
    uint64_t expected;
} examples[] = {
    {"add.s32 d, 0x7fffffff, 1;", 0x80000000},
    {"sub.s64 D, 1, 3;", 0xfffffffffffffffe},
    {"mov.b32 x, 0x0001ffff; mov.b32 y, 0x00020003; add.u16x2 d, x, y;", 0x00030002},
    {"mov.b32 x, 0x80000005; mov.b32 y, 0x00010004; min.s16x2 d, x, y;", 0x80000004},
    {"mov.b32 x, 0x80000005; mov.b32 y, 0x00010009; max.u16x2 d, x, y;", 0x80000009},
    {"mov.b32 x, 0x80000005; mov.b32 y, 0x00010004; min.relu.s16x2 d, x, y;", 4},
    {"max.relu.s32 d, -5, -3;", 0},
    {"mul.lo.s16 h, 300, -300;", 0xa070},
    {"mul.hi.s32 d, -2, 0x40000000;", 0xffffffff},
    {"mul.hi.u64 D, -1, -1;", 0xfffffffffffffffe},
    {"mul.wide.u16 d, 0xffff, 0xffff;", 0xfffe0001},
    {"mad.wide.s32 D, -3, 4, 2;", 0xfffffffffffffff6},
    {"mad.hi.u32 d, 0x80000000, 6, 1;", 4},
    {"div.s32 d, -7, 2;", 0xfffffffd},
    {"rem.s32 d, -7, 2;", 0xffffffff},
    {"div.s32 d, 0x80000000, -1;", 0x80000000},
    {"abs.s16 h, -9;", 9},
    {"min.s32 d, -1, 1;", 0xffffffff},
    {"min.u32 d, -1, 1;", 1},
    {"dp4a.u32.u32 d, 0x01020304, 0xff000102, 1000;", 1000 + 255 + 3 + 8},
    {"dp4a.u32.s32 d, 0x01020304, 0xff000102, 1000;", 1000 - 1 + 3 + 8},
    {"dp2a.lo.s32.u32 d, 0xffff0002, 0x09090380, 0;", 256 - 3},
    {"dp2a.hi.u32.s32 d, 0xffff0002, 0x02ff0909, 0;", 131070 - 2},

    {"shl.b32 d, 1, 32;", 0},
    {"shr.s32 d, -8, 40;", 0xffffffff},
    {"shr.u16 h, 0x8000, 15;", 1},
    {"shr.s16 h, 0x8000, 14;", 0xfffe},
    {"shf.l.wrap.b32 d, 0x89abcdef, 0x01234567, 40;", 0x23456789},
    {"shf.r.wrap.b32 d, 0x89abcdef, 0x01234567, 8;", 0x6789abcd},
    {"shf.l.clamp.b32 d, 0x89abcdef, 0x01234567, 40;", 0x89abcdef},
    {"shf.r.clamp.b32 d, 0x89abcdef, 0x01234567, 40;", 0x01234567},
    {"prmt.b32 d, 0x33221100, 0x77665544, 0x7250;", 0x77225500},
    {"prmt.b32 d, 0x00007f80, 0, 0x9880;", 0x00ffff80},
    {"lop3.b32 d, 0xf0f0, 0xcccc, 0xaaaa, 0x1e;", 0x1e1e},
    {"lop3.b32 d, 0xff00ff00, 0x12345678, 0x9abcdef0, 0xca;", 0x12bc56f0},
    {"bfe.u32 d, 0x12345678, 8, 12;", 0x456},
    {"bfe.s32 d, 0x12345678, 3, 4;", 0xffffffff},
    {"bfe.s32 d, 0x80000000, 28, 8;", 0xfffffff8},
    {"bfe.s32 d, -1, 4, 0;", 0},
    {"bfi.b32 d, 0xabc, 0x11111111, 24, 12;", 0xbc111111},
    {"popc.b64 d, 0xf00000000f;", 8},
    {"clz.b32 d, 0;", 32},
    {"clz.b64 d, 0x100;", 55},
    {"bfind.u32 d, 0;", 0xffffffff},
    {"bfind.shiftamt.u32 d, 0x100;", 23},
    {"brev.b32 d, 0x12;", 0x48000000},
    {"mov.b32 x, 0x12345678; mov.b32 {_, h}, x;", 0x1234},
    {"mov.b32 x, 1; mov.b32 y, 2; mov.b64 D, {x, y};", 0x200000001},
    {"mov.pred q, 1; mov.pred r, 0; or.pred p, r, q; xor.pred p, p, r; not.pred r, p;", 1},

    {"setp.lt.s32 p, -1, 0;", 1},
    {"setp.lo.u32 p, -1, 0;", 0},
    {"setp.ne.f32 p, 0f7fc00000, 1.0;", 0},
    {"setp.neu.f32 p, 0f7fc00000, 1.0;", 1},
    {"setp.geu.f64 p, 0.5, 1.0;", 0},
    {"setp.nan.f32 p, 1.0, 0f7fc00000;", 1},
    {"setp.eq.ftz.f32 p, 0f00000001, 0f80000000;", 1},
    {"mov.pred q, 1; setp.gt.and.s16 p, 2, 1, !q;", 0},
    {"testp.finite.f32 p, 0f7f7fffff;", 1},

    {"add.rn.f32 d, 1.0, 0f33800000;", 0x3f800000},
    {"add.rp.f32 d, 1.0, 0f33800000;", 0x3f800001},
    {"sub.rz.f32 d, 1.0, 0f00000001;", 0x3f7fffff},
    {"add.rm.f32 x, 1.0, -1.0; add.rn.f32 y, 1.0, 0f33c00000; xor.b32 d, x, y;", 0xbf800001},
    {"add.rn.sat.f32 d, 0.75, 0.5;", 0x3f800000},
    {"add.rn.f32 d, 0fffc12345, 1.0;", 0x7fffffff},
    {"mul.rn.f32 d, 0f00800000, 0.5;", 0x00400000},
    {"mul.ftz.f32 d, 0f80800000, 0.5;", 0x80000000},
    {"mul.rn.ftz.f32 d, 0f00400000, 4.0;", 0},
    {"fma.rn.f32 d, 0f3f800001, 0f3f7fffff, -1.0;", 0x337ffffe},
    {"fma.rn.ftz.f32 d, 0f00800000, 1.5, 0f80800000;", 0},
    {"fma.rn.f64 D, 0d3ff0000000000001, 0d3ff0000000000001, 0dbff0000000000002;",
     0x3970000000000000},
    {"div.rn.f32 d, 1.0, 3.0;", 0x3eaaaaab},
    {"div.rz.f32 d, 1.0, 3.0;", 0x3eaaaaaa},
    {"sqrt.rn.f32 d, 2.0;", 0x3fb504f3},
    {"sqrt.rn.f32 d, -1.0;", 0x7fffffff},
    {"sqrt.rn.f64 D, 2.0;", 0x3ff6a09e667f3bcd},
    {"rcp.rn.f32 d, 0f7f000000;", 0x00400000},
    {"rcp.approx.ftz.f32 d, 0f7f000000;", 0},
    {"rcp.approx.ftz.f32 d, 0f80000001;", 0xff800000},
    {"rsqrt.approx.ftz.f32 d, 2.0;", 0x3f3504f3},
    {"rsqrt.approx.ftz.f32 d, 0f007fffff;", 0x7f800000},
    {"min.f32 d, 0f7fc00000, 2.0;", 0x40000000},
    {"max.f32 d, 2.0, 0f7fc00000;", 0x40000000},
    {"max.NaN.f32 d, 2.0, 0f7fc00000;", 0x7fffffff},
    {"min.f32 d, 0f00000000, 0f80000000;", 0x80000000},
    {"max.f32 d, 0f80000000, 0f00000000;", 0},
    {"abs.f32 d, 0f80000001;", 1},
    {"neg.f64 D, 0.0;", 0x8000000000000000},
    {"copysign.f32 d, -1.0, 2.0;", 0xc0000000},

    {"cvt.rzi.s32.f32 d, -2.9;", 0xfffffffe},
    {"cvt.rni.s32.f32 d, 2.5;", 2},
    {"cvt.rmi.s32.f32 d, -0.1;", 0xffffffff},
    {"cvt.rpi.f32.f32 d, 1.1;", 0x40000000},
    {"cvt.rzi.s32.f32 d, 0f4f000000;", 0x7fffffff},
    {"cvt.rzi.u32.f32 d, 0f4f000000;", 0x80000000},
    {"cvt.rzi.u32.f32 d, -5.0;", 0},
    {"cvt.rzi.s32.f32 d, 0f7fc00000;", 0},
    {"cvt.rzi.s32.f64 d, 0d7ff8000000000000;", 0x80000000},
    {"cvt.rni.sat.u8.f32 d, 300.0;", 255},
    {"cvt.rn.f32.s32 d, 16777217;", 0x4b800000},
    {"cvt.rp.f32.u32 d, 16777217;", 0x4b800001},
    {"cvt.rn.f32.u64 d, -1;", 0x5f800000},
    {"cvt.rn.f32.f64 d, 0d47f0000000000000;", 0x7f800000},
    {"cvt.rz.f32.f64 d, 0d47f0000000000000;", 0x7f7fffff},
    {"cvt.f64.f32 D, 0f00000001;", 0x36a0000000000000},
    {"cvt.sat.f32.f32 d, 0f7fc00000;", 0},
    {"mov.b32 x, 0x1280; cvt.s32.s8 d, x;", 0xffffff80},
    {"mov.b64 D, 0x180000000; cvt.s64.s32 D, D;", 0xffffffff80000000},
    {"cvt.u16.u32 h, 0x12345;", 0x2345},
    {"cvt.sat.s16.s32 h, -40000;", 0x8000},
    {"cvt.pack.sat.u8.s32.b32 d, 300, -4, 0xaabbccdd;", 0xccddff00},
    {"cvt.pack.sat.s8.s32.b32 d, 1, -200, 0;", 0x0180},
    {"cvt.pack.sat.u16.s32 d, 70000, 5;", 0xffff0005},
    {"cvt.rn.f16x2.f32 d, 1.0, -2.0;", 0x3c00c000},
    {"cvt.rn.f16x2.f32 d, 65520.0, 65519.0;", 0x7c007bff},
    {"cvt.rz.f16x2.f32 d, 0f7f7fffff, 0fff800000;", 0x7bfffc00},
    {"cvt.rn.satfinite.f16x2.f32 d, 0fff800000, 0f7fc00000;", 0xfbff7fff},
    {"cvt.rn.satfinite.bf16x2.f32 d, 0f7f7fffff, 0f3f818000;", 0x7f7f3f82},
    {"cvt.rn.relu.f16.f32 h, -1.0;", 0},

    {"st.u64 [out], 0x80ff; ld.s8 d, [out+1];", 0xffffff80},
    {"st.u64 [out], -2; ld.global.cs.L2::128B.s32 D, [out];", 0xfffffffffffffffe},
    {"st.u64 [out], -2; ld.u16 D, [out];", 0xfffe},
    {"st.u64 [out], 5; atom.max.u32 x, [out], 9; red.add.u32 [out], x; ld.u32 d, [out];", 14},
    {"prefetch.global.L2 [out+4096]; isspacep.global p, out;", 1},
    {"{ .reg .b32 d; mov.b32 d, 7; bra over; mov.b32 d, 8; over: mov.b32 x, d; }"
     "{ bra over; mov.b32 x, 9; over: add.u32 d, x, 1; }",
     8}};

START_TEST(an_instruction_gives_its_value) {
    const DeviceArray<uint64_t> result(1);
    CUfunction kernel = kernel_of(
        std::string(".reg .pred p, q, r; .reg .b16 h; .reg .b32 d, x, y; .reg .b64 D, wide;"
                    "mov.pred p, 0; mov.b16 h, 0; mov.b32 d, 0; mov.b64 D, 0;") +
        examples[_i].ptx +
        "@p or.b64 D, D, 1; cvt.u64.u16 wide, h; or.b64 D, D, wide;"
        "cvt.u64.u32 wide, d; or.b64 D, D, wide; st.u64 [out], D;");
    ASSERT_OK(run(kernel, 1, 1, result.get()));
    const unsigned long long seen = result.read()[0];
    ck_assert_msg(seen == examples[_i].expected, "%s gives 0x%llx", examples[_i].ptx, seen);
}
END_TEST

template <class To, class From> To bits_as(From from) { return __builtin_bit_cast(To, from); }

uint32_t bits(__half value) { return __half_raw(value).x; }
uint32_t bits(__nv_bfloat16 value) { return __nv_bfloat16_raw(value).x; }
float single(uint32_t word) { return bits_as<float>(word); }

constexpr struct Conversion {
    const char *ptx;
    uint32_t (*reference)(uint32_t);
} conversions[] = {{"cvt.rn.f16.f32 h, x; cvt.u32.u16 x, h;",
                    [](uint32_t x) { return bits(__float2half_rn(single(x))); }},
                   {"cvt.rz.f16.f32 h, x; cvt.u32.u16 x, h;",
                    [](uint32_t x) { return bits(__float2half_rz(single(x))); }},
                   {"cvt.rn.bf16.f32 h, x; cvt.u32.u16 x, h;",
                    [](uint32_t x) { return bits(__float2bfloat16_rn(single(x))); }},
                   {"cvt.rz.bf16.f32 h, x; cvt.u32.u16 x, h;",
                    [](uint32_t x) { return bits(__float2bfloat16_rz(single(x))); }},
                   {"mov.b32 {_, h}, x; cvt.f32.f16 x, h;", [](uint32_t x) {
                        return bits_as<uint32_t>(
                            __half2float(__half_raw{static_cast<uint16_t>(x >> 16)}));
                    }}};

// Every upper half, with lower ones at and around each place where a tie can be.
START_TEST(halves_convert_as_in_nvidias_headers) {
    std::vector<uint32_t> inputs;
    for (uint32_t high = 0; high < 0x10000; high++)
        for (const uint32_t low :
             {0, 1, 0xfff, 0x1000, 0x1001, 0x2000, 0x3000, 0x4000, 0x7fff, 0x8000, 0x8001, 0xf000})
            inputs.push_back(high << 16 | low);
    const DeviceArray<uint32_t> device(inputs);
    CUfunction kernel = kernel_of(
        std::string(".reg .b16 h; .reg .b32 x, y; mov.u32 x, %ctaid.x; mov.u32 y, %tid.x;"
                    "mad.lo.u32 x, x, 256, y; mad.wide.u32 out, x, 4, out; ld.u32 x, [out];") +
        conversions[_i].ptx + "st.u32 [out], x;");
    ASSERT_OK(run(kernel, inputs.size() / 256, 256, device.get()));
    const std::vector<uint32_t> seen = device.read();
    for (size_t i = 0; i < inputs.size(); i++)
        if (seen[i] != conversions[_i].reference(inputs[i]))
            ck_abort_msg("%s gives 0x%x for 0x%x", conversions[_i].ptx, seen[i], inputs[i]);
}
END_TEST

} // namespace

TCase *arithmetic_tests() {
    TCase *tests = tcase_create("arithmetic");
    tcase_add_loop_test(tests, an_instruction_gives_its_value, 0, std::size(examples));
    tcase_add_loop_test(tests, halves_convert_as_in_nvidias_headers, 0, std::size(conversions));
    return tests;
}
