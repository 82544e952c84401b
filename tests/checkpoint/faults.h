/* Makes chosen calls of the C library fail. The linker's --wrap sends them here. */
#ifndef O8_TESTS_CHECKPOINT_FAULTS_H
#define O8_TESTS_CHECKPOINT_FAULTS_H

#include <stdbool.h>
#include <stddef.h>

typedef enum fault_kind {
    ALLOCATION, /* Jansson's too, and the stand-in driver's */
    READING,
    WRITING, /* with flushing, linking and renaming */
    FAULT_KINDS
} fault_kind;

/* Fails call number `first` of this kind, counted from 0, and all later ones if `lasting`. */
void arm_fault(fault_kind kind, long first, bool lasting);

/* Returns whether a call failed. */
bool disarm_fault(void);

typedef struct heap_use {
    long blocks;
    long bytes, peak_bytes;
} heap_use;

/* Also restarts the peak. */
heap_use take_heap_use(void);

/* Act like a file system without O_TMPFILE, and like one that moves a few bytes at a time. */
extern bool lacks_unnamed_files, moves_in_dribbles;

/* If not NULL, called before each read. */
extern void (*before_reading)(size_t offset);

#endif
