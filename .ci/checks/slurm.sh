#!/usr/bin/env bash
# Runs gpuwarden as the prolog, epilog and health check of a real one-node Slurm 26.05. The cluster has private
# network, mount, UTS, IPC and PID namespaces, so its daemons and mounts end with this check.
source .ci/lib.sh
install_apt_packages curl jq iproute2
source .ci/slurm/install.sh

GPUWARDEN="$(realpath "$GPUWARDEN")" SLURM_ROOT="$SLURM_ROOT" TMPDIR="$TEMP_DIR" \
    timeout --signal=KILL 300 unshare --net --mount --uts --ipc --pid --fork --kill-child --mount-proc \
    bash .ci/slurm/scenarios.sh
