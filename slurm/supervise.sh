# shellcheck shell=bash
# Runs a job's command, and requeues the job when that paused or crashed. Sourced by every script.
#
# The command and this file talk through files named $MIDTRAIN_JOURNAL.*:
#   .stop      the time limit is near: save and stop
#   .paused    the command did so
#   .later     it has done what it can for now; holds the seconds until it has more to do
#   .failure   why it failed
#   .fatal     trying again would not help
#   .diverged  it failed because the loss diverged
#   .held      it failed because a node held others back, as a gate does, which is an event of its own
#   .outage    the cause was a passing fault of storage or the network, as it is after status 75
#   .progress  a word that changes whenever the job's nodes have advanced
#   .starts    one line for each start, with the progress at that time
#   .excused   the same line for each start that ended in an outage
#   .waiter    the id of a job that works beside it, and sleeps until it can have saved more
#   .done      it succeeded; holds the number of elements in its array

code=$(dirname "${BASH_SOURCE[0]}")
is_requeued=
teller=
beside_name=
beside_folder=
beside_at_start=

# notify [KEY EVENT STAGE MESSAGE]
# Tells the user's command, if the submission has one, of the events that jobs have left, and of this one.
notify() {
    [[ -r $code/../../notify.env ]] || return 0
    # shellcheck source=/dev/null
    (source "$code/../../notify.env" && exec bash "$code/notify.sh" "$@")
}

# Tells of events as they come, in the background. One allocation may see several stages end.
notify_meanwhile() {
    [[ -r $code/../../notify.env ]] || return 0
    # With a trap, it ends between two calls and not within one.
    (trap exit TERM && while sleep 5 && kill -0 $$; do notify; done) &
    teller=$!
}

# notify_end STATUS
# Tells of what this job has done, now that it has ended for good. It never risks the time limit for that: a job that
# Slurm ends has failed, and those that wait for it are cancelled. What is left is told by the next job.
notify_end() {
    local event=failed name cause
    [[ -z $teller ]] || kill "$teller"
    [[ $1 != 0 || ! -e $MIDTRAIN_JOURNAL.stop ]] || return 0
    if [[ $1 == 0 || -e $MIDTRAIN_JOURNAL.held ]]; then
        notify &
    else
        [[ ! -e $MIDTRAIN_JOURNAL.diverged ]] || event=diverged
        name=$(basename "$(dirname "$MIDTRAIN_JOURNAL")")
        cause=$(cat "$MIDTRAIN_JOURNAL.failure" 2>/dev/null)
        # The elements of an array fail as one.
        notify "job-${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}" $event "${MIDTRAIN_STAGE-}" \
            "$name failed: ${cause:-status $1}"$'\n'"Its log is $MIDTRAIN_JOURNAL.log" &
    fi
    # The warning of the time limit cuts this short.
    wait $! ${teller:+"$teller"}
}

# Runs one of Slurm's commands, and again for five minutes if the controller does not answer.
patiently() {
    for _ in {1..20}; do
        "$@" && return
        sleep 15
    done
    return 1
}

# requeue [SETTING]
# Puts this job back in the queue, to start as a setting of `scontrol update` says.
requeue() {
    local job=$SLURM_JOB_ID
    [[ -z ${SLURM_ARRAY_JOB_ID-} ]] || job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
    unset "${!SQUEUE_@}"
    # A requeue sends TERM to this script and its commands, and only a pending job takes the setting.
    trap '' TERM
    patiently requeue_if_running "$job" || return
    is_requeued=yes
    [[ -z ${1-} ]] || scontrol update "JobId=$job" "$1"
}

# A job that its user cancelled is no longer RUNNING, and a requeue would bring it back.
requeue_if_running() {
    local state
    state=$(squeue --noheader --jobs "$1" --format %T) || return
    [[ $state == RUNNING ]] || return 0
    echo "Requeueing job $1." >&2
    scontrol requeue "$1"
}

# wait_out COUNT MAX_COUNT
# Requeues the job after its COUNT-th outage in a row. Slurm itself needs two minutes before a job may start again.
wait_out() {
    if (($1 > $2)); then
        echo "Gave up after $2 restarts for this fault." | tee -a "$MIDTRAIN_JOURNAL.failure" >&2
        return
    fi
    local minutes=$(($1 < 2 ? 4 : $1 < 5 ? 2 << $1 : 60))
    echo "That may pass. The job starts again in $minutes minutes." >&2
    requeue "StartTime=now+$((minutes * 60))"
}

# Prints the id and the state of the job that this one works beside, if that is queued.
job_beside() {
    unset "${!SQUEUE_@}"
    # If Slurm cannot be asked, that job may well be running.
    patiently squeue --all --noheader --name "$beside_name" --format '%i %T' || echo '0 RUNNING'
}

# work_beside QUEUE_NAME JOURNAL_FOLDER
# That job is looked for before the command runs: if it has ended by then, the command sees all that it has saved.
work_beside() {
    beside_name=$1
    beside_folder=$2
    beside_at_start=$(job_beside)
}

# come_back SECONDS
# Gives the nodes up until the job beside this one can have saved more.
come_back() {
    local id state
    # Waiting is no restart.
    sed -i '$d' "$MIDTRAIN_JOURNAL.starts"
    read -r id state <<<"$(job_beside)"
    case $state in
    '') requeue ;;
    RUNNING)
        echo "$SLURM_JOB_ID" >"$beside_folder/$id.waiter"
        requeue "StartTime=now+$1"
        ;;
    *) requeue "Dependency=after:$id" ;;
    esac
}

# Brings forward the job that sleeps beside this one, which has ended for good. It could sleep for hours more.
wake_waiter() {
    [[ -s $MIDTRAIN_JOURNAL.waiter ]] || return 0
    # Slurm needs two minutes before a requeued job may start again. One that is not pending refuses the setting.
    scontrol update "JobId=$(<"$MIDTRAIN_JOURNAL.waiter")" StartTime=now+130 2>/dev/null || true
}

# count_in SUFFIX LINE
count_in() {
    if [[ -e $MIDTRAIN_JOURNAL.$1 ]]; then grep -cxF "$2" "$MIDTRAIN_JOURNAL.$1"; else echo 0; fi
}

# supervise JOURNAL_FOLDER MAX_RESTARTS MAX_OUTAGE_RESTARTS COMMAND...
# The script that calls it defines ask_progress, which has the job's nodes write .progress.
supervise() {
    local status=0
    start_once "$@" || status=$?
    if [[ ! $is_requeued ]]; then
        wake_waiter
        notify_end "$status"
    fi
    return "$status"
}

start_once() {
    local max_restarts=$2 max_outages=$3 progress=unknown step status hosts
    export MIDTRAIN_JOURNAL=$1/$SLURM_JOB_ID
    shift 3
    rm -f "$MIDTRAIN_JOURNAL".{stop,paused,later,fatal,diverged,held,outage,done}
    trap 'touch "$MIDTRAIN_JOURNAL.stop"' USR1
    trap : TERM
    # After `sbatch --export=NONE`, srun would pass none of these variables on.
    export SLURM_EXPORT_ENV=ALL
    # These are the cores of an interactive job in which sbatch was called.
    [[ ${SLURM_CPU_BIND-} != *mask_cpu* ]] || unset "${!SLURM_CPU_BIND@}"

    # Counted at the start, because after a lost node Slurm requeues the job without asking.
    # If the nodes cannot be asked, the last answer stands, so a job that cannot even start is given up too.
    ask_progress
    [[ ! -s $MIDTRAIN_JOURNAL.progress ]] || progress=$(<"$MIDTRAIN_JOURNAL.progress")
    if ! echo "$progress" >>"$MIDTRAIN_JOURNAL.starts"; then
        # The disk is full or away, so nothing can be counted either.
        requeue StartTime=now+1800
        return 75
    fi
    if (($(count_in starts "$progress") - $(count_in excused "$progress") > max_restarts + 1)); then
        echo "Gave up after $max_restarts restarts without progress." | tee -a "$MIDTRAIN_JOURNAL.failure" >&2
        return 1
    fi
    rm -f "$MIDTRAIN_JOURNAL.failure"

    hosts=$(patiently scontrol show hostnames "$SLURM_JOB_NODELIST")
    export MASTER_ADDR=${hosts%%$'\n'*} MIDTRAIN_LAST_HOST=${hosts##*$'\n'}
    export MASTER_PORT=$((15000 + (SLURM_JOB_ID * 7 + ${SLURM_RESTART_COUNT:-0}) % 15000))
    # In the background, or the trap would wait for it to end. Each signal then cuts one `wait` short.
    "$@" &
    step=$!
    while status=0; wait "$step" || status=$?; kill -0 "$step" 2>/dev/null; do :; done
    # A signal may have ended that wait just as the command did.
    ((status <= 128)) || { wait "$step"; status=$?; }

    if [[ -e $MIDTRAIN_JOURNAL.paused ]]; then
        status=1
    elif ((status == 0)) && [[ $beside_at_start && -s $MIDTRAIN_JOURNAL.later ]]; then
        come_back "$(<"$MIDTRAIN_JOURNAL.later")"
        return
    elif ((status == 0)) && echo "${SLURM_ARRAY_TASK_COUNT:-1}" >"$MIDTRAIN_JOURNAL.done"; then
        return 0
    elif [[ -e $MIDTRAIN_JOURNAL.fatal ]]; then
        return "$status"
    elif ((status == 0 || status == 75)) || [[ -e $MIDTRAIN_JOURNAL.outage ]]; then
        echo "$progress" >>"$MIDTRAIN_JOURNAL.excused"
        wait_out "$(count_in excused "$progress")" "$max_outages"
        return 75
    elif ((status == 126 || status == 127)); then
        echo "The command could not be started. Check slurm.python and the container." >"$MIDTRAIN_JOURNAL.failure"
        return "$status"
    elif [[ ! -e $MIDTRAIN_JOURNAL.failure ]]; then
        echo "A task died with status $status." >"$MIDTRAIN_JOURNAL.failure"
    fi
    requeue
    return "$status"
}

# feed JOURNAL_FOLDER SECONDS COMMAND...
# Runs the feeder for at most so long. It prints when it is to run again, if it is.
feed() {
    local journal=$1/$SLURM_JOB_ID setting status=0
    setting=$(timeout "${@:2}") || status=$?
    if ((status == 124)); then
        requeue
    elif ((status)); then
        echo "The feeder ended with status $status. Submit again for the jobs that it has not queued." >"$journal.failure"
        MIDTRAIN_JOURNAL=$journal notify_end "$status"
        return "$status"
    elif [[ $setting ]]; then
        requeue "$setting"
    fi
}
