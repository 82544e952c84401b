/* Each allocation fails in turn; and saving and loading need no second copy of the state. */
#include "common.h"
#include "faults.h"

typedef struct job {
    rig *rig;
    const char *path;
    o8_load_options options;
} job;

/* Returns how many allocations the call makes, once it has succeeded. */
static long fail_each_allocation(o8_status (*call)(const job *), const job *work, bool lasting) {
    uint64_t before = fingerprint(work->rig);
    for (long first = 0;; first++) {
        describe_case("allocation %ld", first);
        long blocks = take_heap_use().blocks;
        arm_fault(ALLOCATION, first, lasting);
        o8_status status = call(work);
        if (!disarm_fault()) {
            REQUIRE_OK(status);
            report("all failed cleanly");
            return first;
        }
        REQUIRE(status != O8_OK, "its failure went unnoticed");
        REQUIRE(status == O8_OUT_OF_MEMORY, "status %d: %s", status, o8_last_error());
        REQUIRE_FAILS(status, O8_OUT_OF_MEMORY, "out of memory");
        REQUIRE_EQUAL(take_heap_use().blocks, blocks);
        REQUIRE(fingerprint(work->rig) == before, "the optimizer changed");
    }
}

/* Enough of each that every list grows. */
static o8_status build_handle(const job *work) {
    o8_optimizer *handle = NULL;
    const slot *s = work->rig->slots[0];
    o8_status status = o8_optimizer_create(&handle, &s->options, &work->rig->config);
    for (size_t i = 1; i < 10 && status == O8_OK; i++) {
        status = o8_optimizer_add_group(handle, &s->options, NULL);
        if (status == O8_OK) status = o8_optimizer_add_tensor(handle, i, &s->tensor, NULL);
        REQUIRE_EQUAL(o8_optimizer_tensor_count(handle), i - (status != O8_OK));
    }
    o8_optimizer_destroy(handle);
    return status;
}

START_TEST(creating_and_adding_survive) {
    REQUIRE_TRUE(fail_each_allocation(build_handle, &(job){.rig = small_rig(0)}, _i) > 20);
}
END_TEST

static o8_status save(const job *work) {
    return o8_optimizer_save(work->rig->handle, work->path, NULL);
}

START_TEST(saving_survives) {
    const char *folder = new_folder();
    job work = {.rig = small_rig(2), .path = path_in(folder, "state")};
    REQUIRE_TRUE(fail_each_allocation(save, &work, _i) > 300);
    REQUIRE_TRUE(file_holds(work.path, read_file(saved(work.rig))));
    REQUIRE_EQUAL(count_files(folder), 1);
}
END_TEST

static o8_status load_job(const job *work) {
    return o8_optimizer_load(work->rig->handle, work->path, &work->options, NULL);
}

/* The last tensor needs new memory, or a conversion. */
START_TEST(loading_survives) {
    rig *from = small_rig(2), *to = small_rig(1);
    o8_options wide = plain_adamw();
    wide.state_bits = 32;
    rig_add_flat(from, wide, O8_F32);
    rig_add_flat(to, plain_adamw(), O8_F32);
    job work = {to, saved(from), o8_default_load_options()};
    work.options.convert = _i / 2;
    REQUIRE_TRUE(fail_each_allocation(load_job, &work, _i % 2) > 300);
    REQUIRE(work.options.convert || file_holds(saved(to), read_file(work.path)), "wrong state");
}
END_TEST

static o8_status verify(const job *work) {
    o8_checkpoint *checkpoint = NULL;
    o8_status status = o8_checkpoint_open(&checkpoint, work->path);
    if (status == O8_OK) status = o8_checkpoint_verify(checkpoint);
    o8_checkpoint_close(checkpoint);
    return status;
}

START_TEST(verifying_survives) {
    rig *r = small_rig(2);
    REQUIRE_TRUE(fail_each_allocation(verify, &(job){.rig = r, .path = saved(r)}, false) > 300);
}
END_TEST

static double extra_megabytes(o8_status (*call)(const job *), const job *work) {
    long before = take_heap_use().bytes;
    REQUIRE_OK(call(work));
    return (double)(take_heap_use().peak_bytes - before) / (1 << 20);
}

START_TEST(memory_does_not_grow_with_the_state) {
    o8_options wide = plain_adamw();
    wide.state_bits = 32;
    enum { SIZE = 1 << 24 }; /* 128 MB of state */
    job work = {flat_rig(wide, SIZE, 0), path_in(new_folder(), "large"), o8_default_load_options()};
    REQUIRE_AT_MOST(extra_megabytes(save, &work), 50);
    REQUIRE_AT_MOST(extra_megabytes(load_job, &work), 50);
    work.rig = flat_rig(plain_adamw(), SIZE, 0);
    work.options.convert = true;
    REQUIRE_AT_MOST(extra_megabytes(load_job, &work), 58);
}
END_TEST

SUITE(memory) {
    add_test(suite, creating_and_adding_survive, 2, QUICK);
    add_test(suite, saving_survives, 2, QUICK);
    add_test(suite, loading_survives, 4, QUICK);
    add_test(suite, verifying_survives, 1, QUICK);
    add_test(suite, memory_does_not_grow_with_the_state, 1, LONG);
}
