#!/usr/bin/env bash
# Runs `warmstate serve` in the background on a cluster's head.
#
#   server.sh start MODEL [FLAGS]    returns once it serves, and fails if it exits first
#   server.sh stop                   returns once it has drained and gone
set -euo pipefail

key_file=~/.warmstate/api_key
log_file=~/.warmstate/server.log
pid_file=~/.warmstate/server.pid
stop_seconds=120

fail() {
    echo "error: $1" >&2
    exit 1
}

# After a reboot the recorded id may be another program's, so the command is checked too.
server_pid() {
    pgrep --pidfile "$pid_file" --full 'warmstate serve' 2>/dev/null
}

start() {
    local key pid
    stop
    umask 077
    [[ -e $key_file ]] || python -c 'import secrets; print(secrets.token_urlsafe(32))' >"$key_file"
    key=$(tr -d '[:space:]' <"$key_file")
    [[ $key ]] || fail "$key_file is empty"
    [[ ! -e $log_file ]] || mv "$log_file" "$log_file.1"
    touch "$log_file"

    ulimit -n hard
    WARMSTATE_API_KEY=$key setsid warmstate serve --ray-address auto "$@" </dev/null &>>"$log_file" &
    pid=$!
    echo "$pid" >"$pid_file"

    tail --lines=+1 --follow --sleep-interval=0.1 --pid=$$ "$log_file" &
    trap 'sleep 0.5' EXIT # for tail to show the last lines
    until grep -q '^Serving ' "$log_file"; do
        kill -0 "$pid" 2>/dev/null || fail "the server did not start; its log is $log_file on the head"
        sleep 0.5
    done
}

stop() {
    local pid deadline=$((SECONDS + stop_seconds))
    pid=$(server_pid) || return 0
    echo "Draining warmstate"
    kill -TERM "$pid"
    while server_pid >/dev/null; do
        if ((SECONDS >= deadline)); then
            echo "warning: killing warmstate, which still runs after $stop_seconds s" >&2
            kill -KILL "$pid"
        fi
        sleep 0.5
    done
    rm "$pid_file"
}

case ${1-} in
start | stop) "$@" ;;
*) fail "usage: server.sh start MODEL [FLAGS], or server.sh stop" ;;
esac
