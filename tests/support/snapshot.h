/* Host copies of everything that a step may write, to compare or to put back. */
#ifndef O8_TESTS_SNAPSHOT_H
#define O8_TESTS_SNAPSHOT_H

#include "rig.h"

typedef enum snapshot_parts {
    WEIGHTS = 1, /* with the caller's masters */
    STATE = 2,
    GRADS = 4,
    STEP_STATE = 8,
    EVERYTHING = WEIGHTS | STATE | GRADS | STEP_STATE
} snapshot_parts;

typedef struct snapshot snapshot;

/* `parts` is a union of snapshot_parts. */
snapshot *take_snapshot(const rig *r, int parts);

/* Writes into a rig of the same tensors, on any device and at either level. */
void restore_snapshot(const rig *r, const snapshot *saved);

/* Folds every byte into `digest`. */
uint64_t digest_snapshot(uint64_t digest, const snapshot *saved);

/* NULL if the rig holds the saved bytes, or else where it first differs. */
const char *first_difference(const rig *r, const snapshot *saved);

#define REQUIRE_MATCHES(r, saved)                                                                  \
    REQUIRE(!first_difference(r, saved), "%s", first_difference(r, saved))

#endif
