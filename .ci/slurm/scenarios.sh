#!/usr/bin/env bash
# The assertions of .ci/checks/slurm.sh, which runs this script in private namespaces.
source .ci/lib.sh
source .ci/deploy/common.sh
source .ci/slurm/cluster.sh

# list_job_gpus JOB_ID: prints the indices of the GPUs that the service has allocated to the job.
list_job_gpus() {
    fetch_metrics 9400 | sed -n "/^gpu_allocation_info{.*job_id=\"$1\"/s/.*[{,]gpu=\"\([0-9]*\)\".*/\1/p" | xargs
}

# has_job_usage JOB_ID GPU_INDEX: succeeds once the job has been allocated time on the GPU.
has_job_usage() {
    fetch_metrics 9400 | grep -E "^gpu_workload_allocated_seconds_total\{gpu=\"$2\".*job_id=\"$1\".*\} [0-9.]*[1-9]"
}

# assert_job_gpus DESCRIPTION EXPECTED_INDICES JOB_ID
assert_job_gpus() {
    (wait_until 30 has_job_usage "$3" "${2%% *}") || fail_check "$1: the job has GPUs [$(list_job_gpus "$3")]"
    assert_equal "$1" "$2" "$(list_job_gpus "$3")"
}

# list_job_records JOB_ID: prints "USER PARTITION GPU_COUNT" for each record in the log, separated by commas.
list_job_records() {
    jq --raw-output --slurp --arg id "$1" \
        'map(select(.job_id == $id) | "\(.user) \(.partition) \(.gpu_count)") | join(", ")' \
        "$SERVICE_LOG"
}

# has_job_records JOB_ID EXPECTED_RECORDS
has_job_records() {
    [ "$(list_job_records "$1")" = "$2" ]
}

# print_slurm_device_files: prints the GPUs' device files, in the order in which slurmd numbers them.
print_slurm_device_files() {
    "${AS_ROOT[@]}" slurmd -G 2>&1 | sed -n 's|.*Gres Name=gpu .* File=/dev/dri/\([^ ]*\).*|\1|p' | xargs
}

# set_uncorrectable_error_count COUNT: sets GPU 2's counter.
set_uncorrectable_error_count() {
    write_node_file "$(get_gpu_directory 2)/ras/umc_err_count" <<<"ue: $1"$'\nce: 0'
}

repair_gpu() {
    set_uncorrectable_error_count 0
    "${AS_ROOT[@]}" gpuwarden health --clear >/dev/null
}

create_node
slurm_version="$("${AS_ROOT[@]}" slurmd -V)"
[[ $slurm_version == *" 26.05."* ]] || fail_check "expected Slurm 26.05 in $SLURM_ROOT, found $slurm_version"
start_service

echo "--- $slurm_version, File="
start_slurm <<'CONF'
Name=gpu Type=mi210 File=/dev/dri/renderD131
Name=gpu Type=mi210 File=/dev/dri/renderD[129-130]
CONF
assert_equal "Slurm keeps the order of gres.conf" "renderD131 renderD[129-130]" "$(print_slurm_device_files)"
single_gpu_job="$(start_job 1)"
assert_job_gpus "Slurm's GPU 0 is GPU 3" 3 "$single_gpu_job"
dual_gpu_job="$(start_job 2)"
assert_job_gpus "Slurm's GPUs 1 and 2 are GPUs 1 and 2" "1 2" "$dual_gpu_job"

job_status="$("${AS_USER[@]}" gpuwarden status --job "$dual_gpu_job")"
[[ $job_status == *"job $dual_gpu_job: 2 GPUs for "* ]] || fail_check "status --job has no usage: $job_status"
assert_equal "status --job shows the user only the job's GPUs" "[1,2]" \
    "$("${AS_USER[@]}" gpuwarden status --job "$dual_gpu_job" --json | jq -c '[.gpus[].index]')"
assert_equal "a running job has no record" "" "$(list_job_records "$dual_gpu_job")"
end_job "$single_gpu_job" "$dual_gpu_job"
wait_until 30 has_job_records "$dual_gpu_job" "alice compute 2"
assert_equal "the epilog ends the allocation" "" "$(list_job_gpus "$dual_gpu_job")"

assert_equal "a task inherits the TaskProlog's context" prolog_task \
    "$("${AS_USER[@]}" srun printenv SLURM_SCRIPT_CONTEXT)"
"${AS_USER[@]}" GPUWARDEN_LISTEN=127.0.0.1:9401 GPUWARDEN_STATE_DIR=/tmp/state GPUWARDEN_DATA_DIR=/tmp/data \
    srun --job-name=exporter gpuwarden 2>"$NODE_ROOT/var/log/srun.log" &
wait_until 30 fetch_metrics 9401
echo "ok: srun gpuwarden serves metrics"
"${AS_USER[@]}" scancel --name=exporter
wait_until 30 has_node_state idle

echo "--- AutoDetect, with a display card at index 0"
# Slurm reads this file in place of the vendor's library: type|CPU count|CPUs|links|device file|UUID|flags.
# It lists no links, since Slurm invalidates a node whose links include a GPU that Gres= omits.
write_node_file etc/slurm/fake_gpus.conf <<'CONF'
amd_radeon_pro_w6400|8|0-7|(null)|/dev/dri/renderD128|(null)|amd_gpu_env
amd_instinct_mi210|8|0-7|(null)|/dev/dri/renderD129|(null)|amd_gpu_env
amd_instinct_mi210|8|0-7|(null)|/dev/dri/renderD130|(null)|amd_gpu_env
amd_instinct_mi210|8|0-7|(null)|/dev/dri/renderD131|(null)|amd_gpu_env
CONF
start_slurm <<<'AutoDetect=rsmi'
assert_equal "Slurm omits the display card" "renderD129 renderD130 renderD131" "$(print_slurm_device_files)"
requeued_job="$(start_job 1)"
assert_job_gpus "Slurm's GPU 0 is GPU 1" 1 "$requeued_job"

# Another job takes GPU 1 between the two runs, so that a sum over both would have two GPUs.
"${AS_ROOT[@]}" scontrol requeuehold "$requeued_job"
wait_until 30 has_job_records "$requeued_job" "alice compute 1"
wait_until 30 has_node_state idle
other_job="$(start_job 1)"
assert_job_gpus "the next job gets the requeued job's GPU" 1 "$other_job"
"${AS_ROOT[@]}" scontrol release "$requeued_job"
"${AS_ROOT[@]}" scontrol update JobId="$requeued_job" StartTime=now
wait_until 30 has_job_state "$requeued_job" RUNNING
assert_job_gpus "the second run is on another GPU" 2 "$requeued_job"
end_job "$requeued_job"
wait_until 30 has_job_records "$requeued_job" "alice compute 1, alice compute 1"
echo "ok: each run of a requeued job has its own record"

echo "--- health-check.sh"
set_uncorrectable_error_count 1
wait_until 30 has_node_state mixed+drain
reason="$(get_node_field Reason)"
[[ $reason == "gpuwarden: failed: GPU 2 "*uncorrectable_memory* ]] || fail_check "unexpected drain reason: $reason"
echo "ok: a failed GPU drains the node"
repair_gpu
wait_until 30 has_node_state mixed
echo "ok: a repair undrains the node"

"${AS_ROOT[@]}" scontrol update NodeName=node1 State=DRAIN Reason=maintenance
"${AS_ROOT[@]}" SLURMD_NODENAME=node1 /usr/share/gpuwarden/slurm/health-check.sh
assert_equal "an operator's drain is kept" "mixed+drain maintenance" \
    "$(get_node_field StateComplete) $(get_node_field Reason)"
"${AS_ROOT[@]}" scontrol update NodeName=node1 State=UNDRAIN

"${AS_ROOT[@]}" scontrol update NodeName=node1 State=POWER_DOWN
wait_until 30 has_node_state mixed+power_down
set_uncorrectable_error_count 2
wait_until 30 has_node_state mixed+drain+power_down
echo "ok: a failed GPU drains a working node that has the POWER_DOWN flag"

assert_equal "each job has exactly one record" "alice compute 1; alice compute 2" \
    "$(list_job_records "$single_gpu_job"); $(list_job_records "$dual_gpu_job")"
