#include "src/checkpoint/file.h"
#include "src/checkpoint/transfer.h"

#include <float.h>
#include <stdlib.h>

typedef struct saver {
    o8_checkpoint checkpoint;
    o8_session session;
    char *header;
    void *staging;
} saver;

static o8_status fetch_counts(o8_session *session, o8_checkpoint *checkpoint,
                              const o8_step_state *step_state) {
    O8_TRY(session->backend->copy(session, &checkpoint->step, step_state, sizeof *step_state));
    for (size_t i = 0; i < checkpoint->count; i++) {
        o8_record *record = &checkpoint->records[i];
        O8_TRY(session->backend->copy(session, &record->header, record->state.header.data,
                                      sizeof record->header));
    }
    return O8_OK;
}

/* A pointer cannot be saved, and the lr beside it was never used, so its value becomes the lr. */
static o8_status fetch_rates(o8_session *session, o8_checkpoint *checkpoint) {
    for (size_t i = 0; i < checkpoint->group_count; i++) {
        o8_options *group = &checkpoint->groups[i];
        float lr = 0;
        if (!group->lr_pointer) continue;
        O8_TRY(session->backend->copy(session, &lr, group->lr_pointer, sizeof lr));
        if (lr >= 0 && lr <= FLT_MAX) group->lr = lr;
    }
    return O8_OK;
}

static o8_status write_file(void *context, int file) {
    saver *self = context;
    o8_checkpoint *checkpoint = &self->checkpoint;
    checkpoint->file = file;
    O8_TRY(o8_write_at(file, self->header, checkpoint->data_start, 0));
    O8_TRY(o8_transfer(checkpoint, O8_TRANSFER_WRITE, &self->session, self->staging));
    return o8_write_at(file, checkpoint->checksums,
                       checkpoint->array_count * sizeof *checkpoint->checksums,
                       checkpoint->data_start);
}

static o8_status save(saver *self, const o8_optimizer *optimizer, const char *path) {
    O8_TRY(o8_records_of(&self->checkpoint, optimizer));
    O8_TRY(fetch_counts(&self->session, &self->checkpoint, optimizer->step_state));
    O8_TRY(fetch_rates(&self->session, &self->checkpoint));
    O8_TRY(o8_encode_header(&self->checkpoint, &self->header));
    self->staging = o8_new_staging(&self->checkpoint);
    return self->staging ? o8_replace_file(path, write_file, self) : O8_NO_MEMORY;
}

o8_status o8_optimizer_save(const o8_optimizer *optimizer, const char *path, void *stream) {
    O8_TRY(o8_check_whole(optimizer));
    O8_REQUIRE(path);
    saver self = {0};
    O8_TRY(o8_open(&self.session, optimizer->config.device, stream));
    o8_status status = o8_close(&self.session, save(&self, optimizer, path));
    free(self.staging);
    free(self.header);
    o8_clear_checkpoint(&self.checkpoint);
    return o8_blame_file(status, path);
}
