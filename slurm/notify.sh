#!/bin/bash
# Tells the user's `notify` command of events, each at most once. Local runs and Slurm jobs both call this file. It is a
# shell script because a job calls it outside its container, where there may be no Python.
#
#   notify.sh [KEY EVENT STAGE MESSAGE]
#
# It first tells what jobs have left in $MIDTRAIN_WORKDIR/events/, and then the event that is given.
#   KEY.event   an event to tell: its kind, its stage, and from the third line on its message
#   KEY.told    the command has been called for it
# MIDTRAIN_NOTIFY, MIDTRAIN_NOTIFY_EVENTS and MIDTRAIN_NOTIFY_TIMEOUT hold the keys of `notify`.

folder=$MIDTRAIN_WORKDIR/events
log=$folder/notify-$UID.log

json_string() {
    local text=${1//\\/\\\\}
    text=${text//\"/\\\"}
    text=${text//$'\n'/\\n}
    printf '"%s"' "${text//[[:cntrl:]]/ }"
}

# tell KEY EVENT STAGE MESSAGE
tell() {
    local json status=0
    # Of two jobs, only one can create the file. A full disk is worth telling, though no file can be created on it.
    (set -o noclobber && : >"$folder/$1.told") 2>/dev/null || [[ ! -e $folder/$1.told ]] || return 0
    [[ " $MIDTRAIN_NOTIFY_EVENTS " == *" $2 "* ]] || return 0
    export MIDTRAIN_EVENT=$2 MIDTRAIN_STAGE=$3 MIDTRAIN_MESSAGE=${4:0:30000}
    printf -v json '{"event": "%s", "stage": %s, "workdir": %s, "text": %s}' \
        "$2" "$(json_string "$3")" "$(json_string "$MIDTRAIN_WORKDIR")" "$(json_string "$MIDTRAIN_MESSAGE")"
    # The command may hold a secret, and its output may repeat that. So it is on no command line, and its log is private.
    (umask 077 && : >>"$log") 2>/dev/null || log=/dev/null
    # shellcheck disable=SC2016
    printf '%s\n' "$json" |
        timeout --kill-after=2 "$MIDTRAIN_NOTIFY_TIMEOUT" bash -c 'eval "$MIDTRAIN_NOTIFY"' >>"$log" 2>&1 || status=$?
    if ((status == 124 || status == 137)); then
        echo "Note: the notify command was ended after $MIDTRAIN_NOTIFY_TIMEOUT seconds. Its output is in $log" >&2
    elif ((status)); then
        echo "Note: the notify command ended with status $status. Its output is in $log" >&2
    fi
}

mkdir -p "$folder" 2>/dev/null
for name in $(find "$folder" -name '*.event' -printf '%T@ %f\n' 2>/dev/null | sort -n | cut -d ' ' -f 2); do
    { read -r event && read -r stage && message=$(cat); } 2>/dev/null <"$folder/$name" || continue
    rm -f "$folder/$name"
    tell "${name%.event}" "$event" "$stage" "$message"
done
(($# == 0)) || tell "$@"
