# shellcheck shell=bash
# Source this in a batch script, on the line before the job:
#
#     source /opt/preheat/share/preheat/slurm/prelude.sh --budget 30m run job.yaml -- python train.py
#
# It runs preheat-step, which lies beside it and takes the same arguments. On a failure it ends the script. Otherwise it
# exports what the job must share with the rehearsal, and leaves the run folder's path in PREHEAT_RUN.

preheat_prelude() {
    local word previous='' status=0 own_trap=false
    PREHEAT_RUN=preheat-${SLURM_JOB_ID:-run}
    for word in "$@"; do
        case $previous:$word in
            --out:*) PREHEAT_RUN=$word ;;
            *:--) break ;;
        esac
        previous=$word
    done

    # Slurm kills the job's processes as soon as this shell ends, so it outlasts TERM until the step has had its say.
    if [ -z "$(trap -p TERM)" ]; then own_trap=true && trap 'status=143' TERM; fi
    "$(dirname "${BASH_SOURCE[0]}")/preheat-step" --out "$PREHEAT_RUN" "$@" || status=$?
    if $own_trap; then trap - TERM; fi

    if [ "$status" = 0 ] && [ -e "$PREHEAT_RUN/env.sh" ]; then
        # shellcheck source=/dev/null
        source "$PREHEAT_RUN/env.sh"
    fi
    return "$status"
}

preheat_prelude "$@" || {
    # A person at the prompt of salloc keeps the shell, and with it the allocation.
    set -- $?
    [[ $- == *i* ]] || exit "$1"
    return "$1"
}
