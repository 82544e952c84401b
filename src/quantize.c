/* Blockwise quantization on its own. */
#include "src/convert.h"
#include "src/struct_size.h"
#include "src/tensor.h"

#include <inttypes.h>

static o8_status describe(const o8_quantized *quantized, o8_formats *formats) {
    O8_REQUIRE_STRUCT(quantized, sizeof *quantized, o8_make_quantized);
    if ((unsigned)quantized->codec > O8_CODEC_DYNAMIC)
        return O8_REFUSE("quantized.codec is %d, which is no o8_codec", (int)quantized->codec);
    if (quantized->size < 0 || quantized->size > O8_MOST_ELEMENTS)
        return O8_REFUSE("quantized.size is %" PRId64 ", outside 0 to 2^43", quantized->size);
    o8_code adaptive = quantized->is_signed ? O8_CODE_COMPANDED : O8_CODE_RANGE;
    *formats = o8_standalone_formats(
        quantized->codec == O8_CODEC_DYNAMIC ? O8_CODE_DYNAMIC : adaptive, quantized->is_signed);
    return O8_OK;
}

size_t o8_quantized_scale_bytes(const o8_quantized *quantized) {
    o8_formats formats;
    if (describe(quantized, &formats) != O8_OK) return 0;
    return (size_t)(o8_block_count(1, quantized->size) * o8_scale_words(&formats)) *
           sizeof(uint32_t);
}

static o8_status convert(o8_device device, o8_conversion *conversion, const o8_quantized *quantized,
                         void *stream) {
    const o8_floats *plain = &conversion->plain[0];
    O8_TRY(describe(quantized, &conversion->formats));
    if ((unsigned)plain->dtype > O8_F16)
        return O8_REFUSE("dtype must be O8_F32, O8_BF16 or O8_F16");
    bool needed = quantized->size > 0;
    O8_TRY(o8_check_array("values", plain->data, needed, (size_t)o8_dtype_width(plain->dtype)));
    O8_TRY(o8_check_array("quantized.codes", quantized->codes, needed, 1));
    O8_TRY(o8_check_array("quantized.scales", quantized->scales, needed, sizeof(uint32_t)));
    O8_TRY(o8_check_array("rejected", conversion->rejected, false, sizeof(uint64_t)));
    conversion->state = (o8_blocks){{quantized->codes}, quantized->scales, 1, quantized->size};

    o8_session session;
    O8_TRY(o8_open(&session, device, stream));
    bool strict = conversion->direction == O8_ENCODE && !conversion->rejected;
    return o8_close(&session, (strict ? o8_encode_strictly
                                      : o8_run_conversion)(&session, conversion, "values"));
}

o8_status o8_quantize(o8_device device, const void *values, o8_dtype dtype,
                      const o8_quantized *quantized, uint64_t *rejected, void *stream) {
    o8_conversion conversion = {.direction = O8_ENCODE,
                                .plain = {o8_plain_floats((void *)values, dtype)}};
    conversion.rejected = rejected;
    return convert(device, &conversion, quantized, stream);
}

o8_status o8_dequantize(o8_device device, const o8_quantized *quantized, void *values,
                        o8_dtype dtype, void *stream) {
    o8_conversion conversion = {.direction = O8_DECODE, .plain = {o8_plain_floats(values, dtype)}};
    return convert(device, &conversion, quantized, stream);
}
