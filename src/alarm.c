/* Each message has its own numbers, since some frameworks show the same text only once. */
#include <optim8/optim8.h>

#include <inttypes.h>
#include <stdio.h>

/* A dynamic loss scale that starts too high comes down in fewer steps than a long streak. */
enum { GROWTH = 4, LONG_STREAK = 32 };

static bool has_long_streak(o8_alarm *alarm, int64_t skipped_steps, int64_t steps) {
    int64_t skips = skipped_steps - alarm->seen.skipped_steps;
    alarm->seen.skipped_steps = skipped_steps;
    if (skips < steps) {
        alarm->streak = alarm->reported_streak = 0;
        return false;
    }
    alarm->streak += skips;
    return alarm->streak >= LONG_STREAK && alarm->streak / GROWTH >= alarm->reported_streak;
}

const char *o8_alarm_update(o8_alarm *alarm, const o8_step_state *now, int64_t steps) {
    if (!alarm || !now) return NULL;
    alarm->quiet_steps = steps < alarm->quiet_steps ? alarm->quiet_steps - steps : 0;
    if (has_long_streak(alarm, now->skipped_steps, steps)) {
        alarm->reported_streak = alarm->streak;
        (void)snprintf(alarm->message, sizeof alarm->message,
                       "the last %" PRId64 " steps were all skipped because gradients were NaN or "
                       "infinite (%" PRId64 " so far): no weight is changing",
                       alarm->streak, now->skipped_steps);
        return alarm->message;
    }
    if (now->nonfinite <= alarm->seen.nonfinite || alarm->quiet_steps > 0) return NULL;
    if (alarm->interval < INT64_MAX / GROWTH)
        alarm->interval = alarm->interval ? alarm->interval * GROWTH : GROWTH;
    alarm->quiet_steps = alarm->interval;
    (void)snprintf(alarm->message, sizeof alarm->message,
                   "%" PRIu64 " weights were left unchanged because their gradients were NaN, "
                   "infinite or too large to square (%" PRIu64 " so far). This will not be said "
                   "again for %" PRId64 " steps",
                   now->nonfinite - alarm->seen.nonfinite, now->nonfinite, alarm->interval);
    alarm->seen.nonfinite = now->nonfinite;
    return alarm->message;
}
