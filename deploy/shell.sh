# shellcheck shell=bash
# The environment of every command that Ray's launcher runs on a host. ~/.bashrc sources it.

export PATH=~/.warmstate/venv/bin:$PATH

export RAY_AUTH_MODE=token
export RAY_USAGE_STATS_REPORT_URL=disabled:// # Ray would otherwise report that its reports are off
export RAY_SCHEDULER_EVENTS=0                 # a driver logs a traceback for each line of the older autoscaler's
export RAY_memory_monitor_refresh_ms=0        # a rank takes its memory at start-up; Ray must not kill it
export RAY_task_events_report_interval_ms=0
export RAY_worker_niceness=0

# `ray down` has no hook: all that it runs is `ray stop`, on the head. So that is where the server
# drains, while its ranks still live. The workers stop last, or the head would start them again.
ray() {
    local -x RAY_USAGE_STATS_ENABLED=0 # the launcher exports its own choice, after this file is read
    if [[ ${1-} == stop ]]; then
        ~/.warmstate/source/deploy/server.sh stop
        if [[ -z ${RAY_HEAD_IP-} ]] && pgrep --euid "$EUID" --exact gcs_server >/dev/null; then # a live head
            command ray "$@" && python ~/.warmstate/source/deploy/stop_workers.py
            return
        fi
    fi
    command ray "$@"
}

# The address at which this host was reached. Ray would take the one that leads to the internet.
ssh_address() {
    cut -d ' ' -f 3 <<<"$SSH_CONNECTION"
}
