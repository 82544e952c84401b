/* What a checkpoint file holds, as saving and loading both see it. docs/checkpoints.md specifies
 * the format. Faults of a file travel as O8_INVALID_ARGUMENT, since the checks of arguments find
 * most of them, and become O8_BAD_CHECKPOINT on the way out. */
#ifndef O8_CHECKPOINT_CHECKPOINT_H
#define O8_CHECKPOINT_CHECKPOINT_H

#include "src/checkpoint/pieces.h"
#include "src/contents.h"
#include "src/error.h"
#include "src/optimizer.h"
#include "src/tensor.h"

#include <jansson.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "state is saved as it lies in memory");

enum {
    O8_FORMAT_VERSION = 2,
    O8_MOST_HEADER_BYTES = 100000000, /* also the limit of the safetensors library */
    O8_MOST_SAVED_TENSORS = 100000,   /* as many as usually fit in such a header */
    O8_LONGEST_NAME = 1024
};

/* A saved tensor. */
typedef struct o8_record {
    o8_tensor tensor;
    o8_state state; /* its pointers are where the arrays are read from or to; NULL is nowhere */
    o8_formats formats;
    o8_state_header header;
    int64_t group;
    bool has_history;
    size_t unnamed_before;           /* tensors without a name that precede it */
    uint64_t offsets[O8_PART_COUNT]; /* in the data, which follows the header */
} o8_record;

/* A part of a record that is not empty: what safetensors calls a tensor. */
typedef struct o8_saved_array {
    const o8_record *record;
    o8_part part;
} o8_saved_array;

struct o8_checkpoint {
    o8_config config;
    o8_step_state step;
    o8_options *groups;
    size_t group_count;
    o8_record *records;
    size_t count;
    json_t *places; /* from each record's key to its number */
    json_t *names;  /* owns them, if they were read from a file */

    o8_saved_array *arrays;
    uint64_t *checksums; /* one for each array; the data starts with them */
    size_t array_count;

    int version; /* of a file that was read */
    uint64_t header_checksum;
    uint64_t data_start, data_bytes;
    int file;
    char path[256]; /* as much as messages show */
};

/* Returns `status`, with the file's name put before the message of a failure. */
o8_status o8_blame_file(o8_status status, const char *path);

/* The same, for a failure whose cause lies in the file. */
static inline o8_status o8_blame_contents(o8_status status, const char *path) {
    return o8_blame_file(status == O8_INVALID_ARGUMENT ? O8_BAD_CHECKPOINT : status, path);
}

/* ---- records.c ---- */

/* Zeroed, and not NULL for a count of 0. */
void *o8_new_array(size_t count, size_t size);

/* Allocates groups and records. */
o8_status o8_reserve_records(o8_checkpoint *checkpoint, size_t group_count, size_t count);

/* Sets `state`, without pointers, and `formats`. */
o8_status o8_describe_record(o8_record *record, const o8_options *options);

/* Sets `places` and each `unnamed_before`. Refuses names that cannot be keys. */
o8_status o8_index_records(o8_checkpoint *checkpoint);

/* Describes a handle, but for what lies in device memory. Borrows its names. */
o8_status o8_records_of(o8_checkpoint *checkpoint, const o8_optimizer *optimizer);

typedef struct o8_key {
    char text[O8_LONGEST_NAME + 32];
} o8_key;

/* With a `part` of "", the key of the record itself. */
o8_key o8_key_of(const o8_record *record, const char *part);

/* Frees what the checkpoint owns, and leaves its file open. */
void o8_clear_checkpoint(o8_checkpoint *checkpoint);

/* ---- arrays.c ---- */

/* Sets `arrays`, `array_count` and `data_bytes`, and allocates `checksums`. */
o8_status o8_lay_out_arrays(o8_checkpoint *checkpoint);

/* Adds the safetensors entries of all arrays to `header`. */
o8_status o8_write_entries(const o8_checkpoint *checkpoint, json_t *header);

/* Refuses any other entries than those. `items` are what follows the metadata. */
o8_status o8_check_entries(const o8_checkpoint *checkpoint, o8_text items);

/* ---- manifest.c ---- */

o8_status o8_write_manifest(const o8_checkpoint *checkpoint, json_t *manifest);
o8_status o8_read_manifest(o8_checkpoint *checkpoint, o8_text manifest);

/* ---- header.c ---- */

/* Both lay out the arrays, and set `header_checksum` and `data_start`. The caller frees *bytes,
 * which are all that precede the data. */
o8_status o8_encode_header(o8_checkpoint *checkpoint, char **bytes);
o8_status o8_read_header(o8_checkpoint *checkpoint, uint64_t file_bytes);

/* ---- checksum.c ---- */

uint64_t o8_checksum(const void *data, size_t bytes, uint64_t seed);
uint64_t o8_checksum_avx2(const void *data, size_t bytes, uint64_t seed);

#endif
