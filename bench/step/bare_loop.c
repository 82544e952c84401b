#include "bare_loop.h"

#ifdef __x86_64__
#define WIDEST_VECTORS __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define WIDEST_VECTORS
#endif

enum {
    LINE = 64,         /* bytes */
    FRACTION_BITS = 16 /* of positions in lines: scales advance less than a line a turn */
};

typedef struct loop_form {
    size_t turn;     /* elements of one stream before the next has its turn */
    size_t prefetch; /* elements ahead; 0 leaves it to the hardware */
    bool dynamic;    /* threads take pieces as they finish, in place of equal shares */
} loop_form;

const int bare_loop_forms = BARE_LOOP_FORMS;
static const loop_form forms[BARE_LOOP_FORMS] = {
    {256, 0, false}, {64, 1024, true}, {256, 1024, false}, {64, 2048, true}};

typedef struct cursor {
    char *next;
    char *start;
    size_t position, advance; /* in lines from `start`, fixed point */
    size_t ahead;             /* bytes */
    access_kind access;
} cursor;

/* The compiler cannot know that this is zero, nor drop what is stored in the sink. */
static volatile uint64_t opaque_zero;
static _Thread_local volatile uint64_t sink;

/* Inlined with a constant `access`, and vectorised to the width of the calling clone. */
__attribute__((always_inline)) static inline void
touch_lines(cursor *at, const char *end, access_kind access, uint64_t zero, uint64_t *seen) {
    typedef uint64_t word __attribute__((aligned(1), may_alias));
    const size_t ahead = at->ahead;
    char *line = at->next;
    for (; line < end; line += LINE) {
        word *words = (word *)line;
        if (ahead) __builtin_prefetch(line + ahead);
#pragma omp simd
        for (size_t i = 0; i < LINE / sizeof(word); i++) {
            if (access == ACCESS_READ || access == ACCESS_CLEAR) seen[i] ^= words[i];
            if (access == ACCESS_UPDATE) words[i] ^= zero;
            if (access == ACCESS_CLEAR || access == ACCESS_WRITE) words[i] = zero;
        }
    }
    at->next = line;
}

/* Bytes after a stream's last whole line are left out, which can only lower the floor. */
WIDEST_VECTORS static void walk_piece(const stream_set *sets, const piece *share,
                                      const loop_form *form) {
    const stream_set *set = &sets[share->tensor];
    const size_t elements = set->elements;
    const size_t turns = (elements / share->count + form->turn - 1) / form->turn;
    const int count = set->count;
    cursor cursors[MAX_STREAMS];
    for (int i = 0; i < count; i++) {
        const stream *walked = &set->streams[i];
        const size_t lines = walked->bytes / LINE;
        const size_t first = lines * share->index / share->count;
        const size_t last = lines * (share->index + 1) / share->count;
        char *start = walked->data + first * LINE;
        cursors[i] = (cursor){.next = start,
                              .start = start,
                              .advance = (((last - first) << FRACTION_BITS) + turns - 1) / turns,
                              .ahead = form->prefetch * walked->bytes / elements,
                              .access = walked->access};
    }

    const uint64_t zero = opaque_zero;
    uint64_t seen[LINE / sizeof(uint64_t)] = {0};
    for (size_t turn = 0; turn < turns; turn++) {
        for (cursor *at = cursors; at < cursors + count; at++) {
            at->position += at->advance;
            const char *end = at->start + (at->position >> FRACTION_BITS) * LINE;
            switch (at->access) {
            case ACCESS_READ: touch_lines(at, end, ACCESS_READ, zero, seen); break;
            case ACCESS_UPDATE: touch_lines(at, end, ACCESS_UPDATE, zero, seen); break;
            case ACCESS_CLEAR: touch_lines(at, end, ACCESS_CLEAR, zero, seen); break;
            case ACCESS_WRITE: touch_lines(at, end, ACCESS_WRITE, zero, seen); break;
            }
        }
    }
    for (size_t i = 0; i < sizeof seen / sizeof *seen; i++) sink ^= seen[i];
}

void bare_loop(const traffic *moved, int form, int threads) {
    const size_t jobs = moved->piece_count;
    const loop_form *chosen = &forms[form];

#pragma omp parallel num_threads(threads) if (jobs > 1)
    for (int pass = 0; pass < moved->pass_count; pass++) {
        const stream_set *sets = moved->passes[pass];
        if (chosen->dynamic) { // NOLINT(bugprone-branch-clone): the pragmas differ
#pragma omp for schedule(guided)
            for (size_t job = 0; job < jobs; job++) walk_piece(sets, &moved->pieces[job], chosen);
        } else {
#pragma omp for schedule(static)
            for (size_t job = 0; job < jobs; job++) walk_piece(sets, &moved->pieces[job], chosen);
        }
    }
}
