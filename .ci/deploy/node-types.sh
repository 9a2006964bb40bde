# shellcheck shell=bash
# Tests scheduling on nodes that the GPU Operator labels as GPU nodes but that lack its runtime class.
# Requires cluster.sh, pod.sh and the functions in chart.sh.

# add_dra_node NAME DEVICES_YAML: adds a node with a ResourceSlice, as NVIDIA's DRA driver publishes it.
add_dra_node() {
    add_node "$1" nvidia.com/gpu.present=true nvidia.com/gpu.deploy.dra-{driver,validator}=true
    run_quietly kubectl create -f - <<EOF
apiVersion: resource.k8s.io/v1
kind: ResourceSlice
metadata: {name: $1}
spec:
  driver: gpu.nvidia.com
  nodeName: $1
  pool: {name: $1, generation: 1, resourceSliceCount: 1}
  devices: $2
EOF
}

# check_node_types NODE: NODE is the only existing NVIDIA node, and runs container workloads.
check_node_types() {
    add_node passthrough nvidia.com/gpu.present=true nvidia.com/gpu.workload.config=vm-passthrough
    add_node vgpu-host nvidia.com/gpu.present=true nvidia.com/gpu.workload.config=vm-vgpu
    add_node vm-by-default nvidia.com/gpu.present=true nvidia.com/gpu.deploy.sandbox-validator=true
    add_node paused nvidia.com/gpu.present=true nvidia.com/gpu.deploy.client=paused-for-mig-change_paused-for-driver-upgrade
    add_dra_node dra '[{name: gpu-0, attributes: {type: {string: gpu}, uuid: {string: GPU-0}},
            taints: [{key: gpu.nvidia.com/xid, effect: NoSchedule}]},
        {name: mig-placement, attributes: {type: {string: mig}}},
        {name: vfio-0, attributes: {type: {string: vfio}, uuid: {string: GPU-0}}}]'
    add_dra_node dra-mig '[{name: mig-0, attributes: {type: {string: mig}, uuid: {string: MIG-0}}}]'
    # NVIDIA's driver manager writes these empty labels on a node that runs neither component.
    kubectl label node "$1" nvidia.com/gpu.deploy.{sandbox-validator,dra-driver}= >/dev/null
    install_release gpu gpuwarden
    assert_pod_nodes "a pod is scheduled despite empty deploy labels, and not on a VM, DRA or paused node" gpu gpuwarden "$1"

    add_namespace claims privileged
    kubectl label namespace claims resource.kubernetes.io/admin-access=true >/dev/null
    install_release claims gpuwarden --set nvidia.dra=true
    assert_pod_nodes "nvidia.dra schedules a pod only on the DRA nodes" claims gpuwarden "dra dra-mig"
    assert_equal "the claims have adminAccess to a tainted GPU and to the existing MIG device" "gpu-0 true, mig-0 true" \
        "$(query_object claims resourceclaims '[.items[].status.allocation.devices.results[] | "\(.device) \(.adminAccess)"] | sort | join(", ")')"
    assert_equal "the pod uses the resource claim instead of a runtime class" '[{"name":"gpus"}]null' \
        "$(query_object claims daemonset/gpuwarden '.spec.template.spec | .containers[0].resources.claims, .runtimeClassName')"
    assert_equal "workloads.system_namespaces includes the release namespace" "gpu-operator nvidia-gpu-operator nvidia-device-plugin claims" \
        "$(get_config_file claims gpuwarden | sed -n '/system_namespaces/,/^[a-z]/s/^ *- //p' | xargs)"
    assert_config_summary claims gpuwarden "off; rules: 0; power caps: 0."
    # This upgrade changes the claim's spec, which is immutable.
    install_release claims gpuwarden --set nvidia.dra=true,nvidia.deviceClassName=gpu.nvidia.com,updateStrategy.type=OnDelete
    kubectl label node dra dra-mig --overwrite nvidia.com/gpu.deploy.dra-validator=paused-for-driver-upgrade >/dev/null
    assert_pod_nodes "the DRA pod is evicted during a driver upgrade" claims gpuwarden ""
    run_quietly helm -n claims uninstall gpuwarden
    run_quietly kubectl delete node passthrough vgpu-host vm-by-default paused dra dra-mig
}
