# shellcheck shell=bash
# Runs a job's command, and requeues the job when that paused or crashed. Sourced by every script.
#
# The command and this file talk through files named $MIDTRAIN_JOURNAL.*:
#   .stop      the time limit is near: save and stop
#   .paused    the command did so
#   .failure   why it failed
#   .fatal     trying again would not help
#   .progress  a word that changes whenever the job's nodes have advanced
#   .starts    one line for each start, with the progress at that time

# supervise JOURNAL_FOLDER MAX_RESTARTS COMMAND...
# The script that calls it defines ask_progress, which has the job's nodes write .progress.
supervise() {
    local max_restarts=$2 job=$SLURM_JOB_ID progress=unknown step status
    export MIDTRAIN_JOURNAL=$1/$SLURM_JOB_ID
    shift 2
    rm -f "$MIDTRAIN_JOURNAL".{stop,paused,fatal}
    trap 'touch "$MIDTRAIN_JOURNAL.stop"' USR1
    trap : TERM
    [[ -z ${SLURM_ARRAY_JOB_ID-} ]] || job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID

    # Counted at the start, because after a lost node Slurm requeues the job without asking.
    # If the nodes cannot be asked, the last answer stands, so a job that cannot even start is given up too.
    ask_progress
    [[ ! -s $MIDTRAIN_JOURNAL.progress ]] || progress=$(<"$MIDTRAIN_JOURNAL.progress")
    echo "$progress" >>"$MIDTRAIN_JOURNAL.starts"
    if (($(grep -cxF "$progress" "$MIDTRAIN_JOURNAL.starts") > max_restarts + 1)); then
        echo "Gave up after $max_restarts restarts without progress." | tee -a "$MIDTRAIN_JOURNAL.failure" >&2
        return 1
    fi
    rm -f "$MIDTRAIN_JOURNAL.failure"

    MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
    export MASTER_ADDR MASTER_PORT=$((15000 + (SLURM_JOB_ID * 7 + ${SLURM_RESTART_COUNT:-0}) % 15000))
    # In the background, or the trap would wait for it to end. Each signal then cuts one `wait` short.
    "$@" &
    step=$!
    while status=0; wait "$step" || status=$?; kill -0 "$step" 2>/dev/null; do :; done
    # A signal may have ended that wait just as the command did.
    ((status <= 128)) || { wait "$step"; status=$?; }

    if [[ -e $MIDTRAIN_JOURNAL.paused ]]; then
        status=1
    elif ((status == 0)) || [[ -e $MIDTRAIN_JOURNAL.fatal ]]; then
        return "$status"
    elif ((status == 126 || status == 127)); then
        echo "The command could not be started. Check slurm.python and the container." >"$MIDTRAIN_JOURNAL.failure"
        return "$status"
    elif [[ ! -e $MIDTRAIN_JOURNAL.failure ]]; then
        echo "A task died with status $status." >"$MIDTRAIN_JOURNAL.failure"
    fi
    # A job that its user cancelled is no longer RUNNING, and a requeue would bring it back.
    if [[ $(squeue --noheader --jobs "$job" --format %T) == RUNNING ]]; then
        echo "Requeueing job $job." >&2
        scontrol requeue "$job"
    fi
    return "$status"
}
