# shellcheck shell=bash
# Functions that build and control a one-node cluster in a writable overlay of $SLURM_ROOT. Source this file after
# .ci/lib.sh, as process 1 of the namespaces that .ci/checks/slurm.sh creates.
# The GPUs are a synthetic AMD sysfs tree, which the release binary reads without a library. GPU 0 is a display
# card, GPUs 1 to 3 are accelerators, and GPU N has the device file renderD(128 + N).
[ $$ = 1 ] || fail_check "expected to be process 1 of a private PID namespace, found process $$; run .ci/run slurm"

NODE_ROOT="$TEMP_DIR/node/root"
SERVICE_LOG="$NODE_ROOT/var/log/gpuwarden.log"
GPU_NAMES=("AMD Radeon PRO W6400" "AMD Instinct MI210" "AMD Instinct MI210" "AMD Instinct MI210")
# Command prefixes, not functions, so that $! is the program's process ID and not a subshell's.
AS_ROOT=(chroot "$NODE_ROOT" env -i -C /tmp PATH=/usr/sbin:/usr/bin)
AS_USER=(chroot --userspec=alice:alice "$NODE_ROOT" env -i -C /tmp PATH=/usr/bin)

# Replaces the exit trap of .ci/lib.sh. The kernel ends the other processes with process 1, and the caller removes
# $TEMP_DIR.
print_logs_on_failure() {
    [ $? = 0 ] || tail -n 30 "$NODE_ROOT"/var/log/*.log >&2
}
trap print_logs_on_failure EXIT

# write_node_file PATH <CONTENTS: also creates the parent directories.
write_node_file() {
    install -D -m 644 /dev/stdin "$NODE_ROOT/$1"
}

# get_gpu_directory GPU_INDEX: prints the GPU's PCI directory, relative to $NODE_ROOT.
get_gpu_directory() {
    echo "sys/bus/pci/devices/0000:1$1:00.0"
}

# create_gpu GPU_INDEX
create_gpu() {
    local directory name minor=$((128 + $1))
    directory="$(get_gpu_directory "$1")"
    local -A attributes=(
        [vendor]=0x1002 [device]=0x740f [class]=0x038000 [unique_id]="e3a9c0ffee12345$1"
        [product_name]="${GPU_NAMES[$1]}" [gpu_busy_percent]=50 [power_dpm_force_performance_level]=auto
        [mem_info_vram_total]=68702699520 [mem_info_vram_used]=1000000000 [ras/umc_err_count]=$'ue: 0\nce: 0'
        [uevent]="DRIVER=amdgpu"$'\n'"PCI_SLOT_NAME=${directory##*/}"
        ["drm/card$1/dev"]="226:$1" ["drm/renderD$minor/dev"]="226:$minor"
    )
    for name in "${!attributes[@]}"; do write_node_file "$directory/$name" <<<"${attributes[$name]}"; done
    printf 'simd_count 416\nlocation_id %d\ndrm_render_minor %d\n' $((0x1${1}00)) "$minor" |
        write_node_file "sys/class/kfd/kfd/topology/nodes/$1/properties"
    mkdir -p "$NODE_ROOT/sys/class/drm/card$1" "$NODE_ROOT/sys/bus/pci/drivers/amdgpu" "$NODE_ROOT/dev/dri"
    ln -s "/$directory" "$NODE_ROOT/sys/class/drm/card$1/device"
    ln -s "/$directory" "$NODE_ROOT/sys/bus/pci/drivers/amdgpu/"
    ln -s /sys/bus/pci/drivers/amdgpu "$NODE_ROOT/$directory/driver"
    # Slurm requires a device file. It has the numbers of /dev/null, so that nothing can open a GPU of the host.
    mknod "$NODE_ROOT/dev/dri/renderD$minor" c 1 3
}

create_node() {
    local name gpu_index overlay_directory="$TEMP_DIR/node"
    hostname node1
    ip link set lo up
    # With only 127.0.0.1, getaddrinfo's AI_ADDRCONFIG returns no IPv4 address.
    ip address add 127.0.0.2/8 dev lo

    mkdir "$overlay_directory"
    mount -t tmpfs tmpfs "$overlay_directory"
    mkdir "$overlay_directory"/{upper,work,root}
    mount -t overlay overlay "$NODE_ROOT" \
        -o "lowerdir=$SLURM_ROOT,upperdir=$overlay_directory/upper,workdir=$overlay_directory/work"
    mount -t proc proc "$NODE_ROOT/proc"
    for name in null urandom; do
        touch "$NODE_ROOT/dev/$name"
        mount --bind "/dev/$name" "$NODE_ROOT/dev/$name"
    done
    mkdir -p "$NODE_ROOT"/{var/spool/slurm{ctl,}d,var/lib/gpuwarden,usr/share/gpuwarden}
    # The packages' scripts, which would create these links and files, have not run.
    for name in slurmctld slurmd slurmstepd; do ln -s "$name-wlm" "$NODE_ROOT/usr/sbin/$name"; done
    write_node_file etc/hosts <<<'127.0.0.1 localhost node1'
    write_node_file etc/passwd <<<$'root:x:0:0::/root:/bin/sh\nalice:x:4001:4001::/tmp:/bin/sh'
    write_node_file etc/group <<<$'root:x:0:\nalice:x:4001:'
    write_node_file etc/slurm/slurm.conf <.ci/slurm/slurm.conf
    write_node_file etc/slurm/cgroup.conf <<<'CgroupPlugin=disabled'

    for gpu_index in "${!GPU_NAMES[@]}"; do create_gpu "$gpu_index"; done
    install "$GPUWARDEN" "$NODE_ROOT/usr/bin/gpuwarden"
    cp -r deploy/slurm "$NODE_ROOT/usr/share/gpuwarden/"
    write_node_file dev/kmsg </dev/null
    write_node_file etc/gpuwarden/config.toml <<'TOML'
listen = "127.0.0.1:9400"
poll = { interval = "200ms", slow_interval = "1s" }
TOML
}

# fetch_metrics PORT
fetch_metrics() {
    curl --silent --show-error --fail --noproxy '*' --max-time 20 "http://127.0.0.1:$1/metrics"
}

start_service() {
    "${AS_ROOT[@]}" gpuwarden --log.format json 2>>"$SERVICE_LOG" &
    wait_until 30 fetch_metrics 9400
}

# get_node_field NAME: prints a field of `sinfo --Format`.
get_node_field() {
    "${AS_ROOT[@]}" sinfo --noheader --Format="$1:"
}

# has_node_state STATE: STATE includes the flags, as in mixed+drain.
has_node_state() {
    [ "$(get_node_field StateComplete)" = "$1" ]
}

# start_slurm <GRES_CONF: stops the daemons if they run, and starts them. Job IDs continue.
start_slurm() {
    local pid
    # slurmd stops first, since it waits for a health check, which may be waiting for slurmctld.
    for pid in ${SLURMD_PID:-} ${SLURMCTLD_PID:-}; do
        kill "$pid"
        wait "$pid"
    done
    write_node_file etc/slurm/gres.conf
    "${AS_ROOT[@]}" slurmctld -D >"$NODE_ROOT/var/log/slurmctld.log" 2>&1 &
    SLURMCTLD_PID=$!
    wait_until 30 "${AS_ROOT[@]}" scontrol ping
    "${AS_ROOT[@]}" slurmd -D >"$NODE_ROOT/var/log/slurmd.log" 2>&1 &
    SLURMD_PID=$!
    wait_until 30 "${AS_ROOT[@]}" scontrol show slurmd
    wait_until 30 has_node_state idle
}

# has_job_state JOB_ID STATE
has_job_state() {
    [ "$("${AS_ROOT[@]}" squeue --noheader --states=all --jobs="$1" --format=%T)" = "$2" ]
}

# start_job GPU_COUNT: starts a batch job that runs until end_job, and prints its ID.
start_job() {
    local job_id
    # shellcheck disable=SC2016 # expanded by the job
    job_id="$("${AS_USER[@]}" sbatch --parsable --gres="gpu:$1" \
        --wrap 'until [ -e "end-$SLURM_JOB_ID" ]; do sleep 0.2; done')"
    wait_until 30 has_job_state "$job_id" RUNNING
    echo "$job_id"
}

# end_job JOB_ID...
end_job() {
    local job_id
    for job_id in "$@"; do touch "$NODE_ROOT/tmp/end-$job_id"; done
    for job_id in "$@"; do wait_until 30 has_job_state "$job_id" COMPLETED; done
}
