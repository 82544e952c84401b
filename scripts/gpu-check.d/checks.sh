# shellcheck shell=bash disable=SC2154 # logs and stage_seconds are gpu-check's
# A stage is a list of checks. Each runs whatever became of the others, until the stage's time is
# up, and gets its line in summary.txt at once, so that a run that is killed leaves its results.

record() {
    printf '%s\n' "$*" >>"$logs/summary.txt"
    summary+=("$*")
}

end_on_signal() { trap 'exit 130' INT TERM HUP; }

# until_deadline COMMAND...: runs it in a process group of its own, which can be stopped as a whole.
until_deadline() {
    ((SECONDS < deadline)) || skip "the stage's $stage_seconds s are up"
    set -m
    (
        set -e
        "$@"
    ) </dev/null &
    set +m
    local job=$!
    # shellcheck disable=SC2064 # the group is known now
    trap "kill -KILL -- -$job 2>/dev/null || true" EXIT
    end_on_signal
    while kill -0 $job 2>/dev/null; do
        ((SECONDS < deadline)) || die "stopped, since the stage's $stage_seconds s are up"
        sleep 0.05
    done
    wait $job
}

# check NAME COMMAND...: leaves the outcome in $outcome.
check() {
    local name="$stage: $1" start=$SECONDS
    say "== $name"
    attempt until_deadline "${@:2}"
    [[ $outcome != SKIPPED ]] || any_skipped=1
    record "$(printf '%-40s %-8s %4d s' "$name" "$outcome" $((SECONDS - start)))"
}

# run_checks STAGE...: each stage_NAME calls `check`.
run_checks() {
    local stage deadline outcome any_skipped=0 gpus
    end_on_signal
    gpus=$(nvidia-smi --query-gpu=name,driver_version --format=csv,noheader 2>/dev/null) || gpus=
    record "$(date -u '+%F %R UTC'), GPU and driver: ${gpus:-none, so nothing runs on a device}"
    for stage; do
        deadline=$((SECONDS + stage_seconds))
        check build build_for_the_gpu
        [[ $outcome == passed ]] || break
        if [[ -n $gpus ]]; then
            "stage_$stage"
        else
            check "all checks" skip "nvidia-smi finds no GPU"
        fi
    done
    sum_up || return
    ((!any_skipped)) || return "$skipped_status"
}
