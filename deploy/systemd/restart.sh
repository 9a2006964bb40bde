#!/bin/sh
# Restarts gpuwarden, if it is running, without changing any GPU setting. "systemctl try-restart" does that
# only with systemd 244 or later, and only if the unit sets RestartKillSignal.
set -eu
unit=gpuwarden.service
# Timeouts, as counts of the 0.1 s polling interval.
KILL_POLL_COUNT=300
MAX_POLL_COUNT=400

get_main_pid() { systemctl show --property MainPID --value $unit; }

systemctl --quiet is-active $unit || exit 0
old_pid="$(get_main_pid)"
systemctl kill --kill-who=main --signal=USR2 $unit

poll_count=0
while [ "$(get_main_pid)" = "$old_pid" ]; do
    case $poll_count in
        # The journal is written before each setting, so the next process can also take over after SIGKILL.
        "$KILL_POLL_COUNT") systemctl kill --kill-who=main --signal=KILL $unit ;;
        "$MAX_POLL_COUNT")
            echo "cannot restart $unit: process $old_pid is blocked in the kernel and did not exit on SIGKILL" >&2
            exit 1
            ;;
    esac
    poll_count=$((poll_count + 1))
    sleep 0.1
done
systemctl start $unit
