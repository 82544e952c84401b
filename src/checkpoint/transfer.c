/* Arrays are cut into pieces that threads read or write, check and hash while they are in cache. An
 * array's checksum is the sum of its pieces' hashes, each seeded by the header and by its place. */
#include "src/checkpoint/transfer.h"
#include "src/checkpoint/file.h"

#include <stdlib.h>

enum {
    PIECE_BYTES = 3 << 17, /* part of the format; whole blocks of one, two or three scale words */
    BUFFERS = 128,         /* of the staging memory, each for a piece */
    GRAIN = 8,
    /* Long batches give each thread long runs of the file, which read-ahead needs. */
    BATCH_PIECES = BUFFERS * GRAIN
};

typedef struct piece {
    const o8_saved_array *array;
    char *memory; /* on the device */
    uint64_t offset;
    size_t bytes;
    bool is_last; /* of its array */

    int error;
    uint64_t hash;
    const char *flaw;
} piece;

typedef struct transfer {
    const o8_checkpoint *checkpoint;
    o8_transfer_mode mode;
    o8_session *session;
    bool is_staged; /* each piece passes through a buffer on its way to or from the device */
    size_t buffer_bytes;

    piece *batch;
    int count;

    uint64_t sum; /* of the array in hand, so far */
    const char *flaw;
} transfer;

static size_t at_most(size_t value, size_t most) { return value < most ? value : most; }

static size_t bytes_of(const o8_saved_array *array) {
    return o8_part_buffer(&array->record->state, array->part)->bytes;
}

/* The staging memory holds a batch's list, and then the buffers. Returns their number. */
static size_t measure_buffers(const o8_checkpoint *checkpoint, size_t *buffer_bytes) {
    size_t pieces = 0, longest = 0;
    for (size_t i = 0; i < checkpoint->array_count; i++) {
        size_t bytes = bytes_of(&checkpoint->arrays[i]);
        pieces += (bytes + PIECE_BYTES - 1) / PIECE_BYTES;
        if (bytes > longest) longest = bytes;
    }
    *buffer_bytes = at_most(longest + -longest % sizeof(double), PIECE_BYTES);
    return at_most(pieces, BUFFERS);
}

void *o8_new_staging(const o8_checkpoint *checkpoint) {
    size_t buffer_bytes = 0;
    size_t buffers = measure_buffers(checkpoint, &buffer_bytes);
    return malloc(BATCH_PIECES * sizeof(piece) + buffers * buffer_bytes);
}

static char *buffer_at(const transfer *self, int64_t number) {
    return (char *)(self->batch + BATCH_PIECES) + (size_t)number * self->buffer_bytes;
}

static void run_pieces(const void *context, int64_t first, int64_t end) {
    const transfer *self = context;
    const o8_checkpoint *checkpoint = self->checkpoint;
    for (int64_t i = first; i < end; i++) {
        piece *p = &self->batch[i];
        char *data = self->is_staged ? buffer_at(self, i) : p->memory;
        if (self->mode == O8_TRANSFER_VERIFY)
            data = buffer_at(self, first / GRAIN); /* stays in cache */
        p->error =
            o8_move_bytes(checkpoint->file, data, p->bytes, checkpoint->data_start + p->offset,
                          self->mode == O8_TRANSFER_WRITE);
        if (p->error) continue;
        p->hash = o8_checksum(data, p->bytes, checkpoint->header_checksum + p->offset);
        if (self->mode == O8_TRANSFER_READ) continue;
        const o8_record *record = p->array->record;
        p->flaw = o8_find_flaw(&record->state, &record->formats, p->array->part, data, p->bytes);
    }
}

/* Damage is reported before a flaw, which it may have caused. */
static o8_status finish_array(transfer *self, const o8_saved_array *array) {
    const o8_checkpoint *checkpoint = self->checkpoint;
    uint64_t *checksum = &checkpoint->checksums[array - checkpoint->arrays];
    if (self->mode == O8_TRANSFER_WRITE) *checksum = self->sum;
    if (*checksum != self->sum) self->flaw = "is damaged: its checksum does not match";
    self->sum = 0;
    if (!self->flaw) return O8_OK;
    const o8_record *record = array->record;
    return o8_blame(O8_REFUSE("%s %s", o8_part_name(&record->state, array->part), self->flaw),
                    &record->tensor, (size_t)(record - checkpoint->records));
}

static o8_status run_batch(transfer *self) {
    o8_session *session = self->session;
    bool writes = self->mode == O8_TRANSFER_WRITE;
    int count = self->count;
    self->count = 0;
    for (int i = 0; i < count && self->is_staged && writes; i++)
        O8_TRY(session->backend->copy(session, buffer_at(self, i), self->batch[i].memory,
                                      self->batch[i].bytes));
    o8_cpu_backend.run_loop(&(o8_loop){run_pieces, self, count, GRAIN}, session->device.threads);
    for (int i = 0; i < count; i++) {
        const piece *p = &self->batch[i];
        if (p->error) return O8_IO_FAILURE(writes ? "write it" : "read it", p->error);
        self->sum += p->hash;
        if (p->flaw) self->flaw = p->flaw;
        if (p->is_last) O8_TRY(finish_array(self, p->array));
        if (self->is_staged && self->mode == O8_TRANSFER_READ)
            O8_TRY(session->backend->copy(session, p->memory, buffer_at(self, i), p->bytes));
    }
    return O8_OK;
}

static o8_status queue_array(transfer *self, const o8_saved_array *array) {
    o8_buffer buffer = *o8_part_buffer(&array->record->state, array->part);
    if (!buffer.data && self->mode != O8_TRANSFER_VERIFY) return O8_OK;
    for (size_t at = 0; at < buffer.bytes; at += PIECE_BYTES) {
        self->batch[self->count++] = (piece){
            .array = array,
            .memory = buffer.data ? (char *)buffer.data + at : NULL,
            .offset = array->record->offsets[array->part] + at,
            .bytes = at_most(buffer.bytes - at, PIECE_BYTES),
            .is_last = buffer.bytes - at <= PIECE_BYTES,
        };
        if (self->count == (self->is_staged ? BUFFERS : BATCH_PIECES)) O8_TRY(run_batch(self));
    }
    return O8_OK;
}

o8_status o8_transfer(const o8_checkpoint *checkpoint, o8_transfer_mode mode, o8_session *session,
                      void *staging) {
    transfer self = {.checkpoint = checkpoint,
                     .mode = mode,
                     .session = session,
                     .is_staged = session->device.kind != O8_CPU && mode != O8_TRANSFER_VERIFY,
                     .batch = staging};
    measure_buffers(checkpoint, &self.buffer_bytes);
    for (size_t i = 0; i < checkpoint->array_count; i++)
        O8_TRY(queue_array(&self, &checkpoint->arrays[i]));
    return run_batch(&self);
}
