/* Overlap among strided views, against counting every byte. */
#include "support/harness.h"
#include "support/random.h"

enum { VIEWS = 3, DIMS = 3, BYTES = 1024 };

static int64_t below(rng *r, int bound) { return (int64_t)(random_bits(r) % (uint64_t)bound); }

static bool marks_a_byte_twice(const o8_view *view, const char *memory, char *taken) {
    bool twice = false;
    int64_t size = 1;
    for (int dim = 0; dim < view->dims; dim++) size *= view->sizes[dim];
    for (int64_t element = 0; element < size; element++) {
        int64_t offset = 0, rest = element;
        for (int dim = 0; dim < view->dims; rest /= view->sizes[dim++])
            offset += rest % view->sizes[dim] * view->strides[dim];
        char *first = taken + ((const char *)view->data - memory) + offset * view->element_bytes;
        for (size_t byte = 0; byte < view->element_bytes; byte++) twice |= first[byte]++ > 0;
    }
    return twice;
}

START_TEST(agrees_with_counting) {
    static const char memory[BYTES];
    rng r = {7};
    int refused = 0;
    for (int trial = 0; trial < 20000; trial++) {
        o8_view views[VIEWS];
        int64_t sizes[VIEWS][DIMS], strides[VIEWS][DIMS];
        char taken[BYTES] = {0};
        size_t count = 1 + (size_t)below(&r, VIEWS);
        bool overlaps = false;
        for (size_t i = 0; i < count; i++) {
            for (int dim = 0; dim < DIMS; dim++) {
                sizes[i][dim] = below(&r, 20) ? 1 + below(&r, 3) : 0;
                strides[i][dim] = below(&r, 12);
            }
            views[i] = (o8_view){"v",
                                 memory + below(&r, 64),
                                 (size_t)2 << below(&r, 3),
                                 (int)below(&r, DIMS + 1),
                                 sizes[i],
                                 strides[i]};
            overlaps |= marks_a_byte_twice(&views[i], memory, taken);
        }
        REQUIRE((o8_views_check(views, count) != O8_OK) == overlaps, "trial %d", trial);
        refused += overlaps;
    }
    REQUIRE_TRUE(refused > 5000 && refused < 15000);
}
END_TEST

START_TEST(names_the_culprit_and_refuses_nonsense) {
    static const float memory[64];
    const int64_t sizes[] = {8, 4}, columns[] = {8, 2}, huge[] = {INT64_MAX, INT64_MAX};
    o8_view views[] = {{"even", memory, 4, 2, sizes, columns},
                       {"odd", memory + 1, 4, 2, sizes, columns},
                       {"third", memory + 2, 4, 1, sizes, columns}};
    REQUIRE_OK(o8_views_check(views, 2));
    REQUIRE_REFUSED(o8_views_check(views, 3), "third overlaps another");
    REQUIRE_REFUSED(o8_views_check(&(o8_view){"row", memory, 4, 1, huge, (int64_t[]){0}}, 1),
                    "row overlaps itself");
    REQUIRE_REFUSED(o8_views_check(&(o8_view){"big", memory, 4, 2, huge, huge}, 1), "big", "end");
    REQUIRE_REFUSED(o8_views_check(&(o8_view){NULL, memory, 4, 1, sizes, (int64_t[]){-1}}, 1),
                    "negative");
    REQUIRE_REFUSED(o8_views_check(&(o8_view){"bare", memory, 4, 1, NULL, NULL}, 1), "strides");
    REQUIRE_REFUSED(o8_views_check(NULL, 1), "views");
}
END_TEST

SUITE(views) {
    add_test(suite, agrees_with_counting, 1, QUICK);
    add_test(suite, names_the_culprit_and_refuses_nonsense, 1, QUICK);
}
