# shellcheck shell=bash
# Runs a script's stages to the end, whatever fails, and sums them up. Source it after lib.sh.

readonly skipped_status=77
summary=()
any_failed=0

# skip REASON: ends the stage as neither passed nor failed.
skip() {
    say "skipped: $*"
    exit "$skipped_status"
}

# attempt COMMAND...: runs it in a subshell, which stops at its first failing command, and sets
# outcome.
attempt() {
    # In a condition, or left of ||, bash would ignore -e all the way down.
    set +e
    (
        set -e
        "$@"
    )
    case $? in
    0) outcome=passed ;;
    "$skipped_status") outcome=SKIPPED ;;
    *) outcome=FAILED any_failed=1 ;;
    esac
    set -e
}

# run_stage NAME: calls stage_NAME.
run_stage() {
    local name=$1 start=$SECONDS outcome
    say "== $name"
    attempt "stage_$name"
    summary+=("$(printf '%-10s %-8s %4d s' "$name" "$outcome" $((SECONDS - start)))")
}

# Prints a line for each stage, and fails if one of them did.
sum_up() {
    printf '%s\n' "" "${summary[@]}"
    return "$any_failed"
}
