# shellcheck shell=bash
# A Kubernetes control plane on loopback. Source this file after .ci/lib.sh. There is no kubelet, so pods
# are scheduled but never run.

start_cluster() {
    local cluster_directory="$TEMP_DIR/cluster" token port etcd_client_url etcd_peer_url
    # With this gate, the scheduler requires the API server to serve resource.k8s.io/v1alpha3.
    local feature_gates=--feature-gates=DRADeviceTaints=true
    mkdir "$cluster_directory"
    token="$(openssl rand -hex 16)" port="$(find_free_port)"
    etcd_client_url="http://127.0.0.1:$(find_free_port)"
    etcd_peer_url="http://127.0.0.1:$(find_free_port)"
    echo "$token,admin,admin,system:masters" >"$cluster_directory/tokens"
    openssl genrsa -out "$cluster_directory/accounts.key" 2048 2>/dev/null

    etcd --data-dir "$cluster_directory/etcd" --unsafe-no-fsync \
        --listen-client-urls "$etcd_client_url" --advertise-client-urls "$etcd_client_url" \
        --listen-peer-urls "$etcd_peer_url" --initial-advertise-peer-urls "$etcd_peer_url" \
        --initial-cluster "default=$etcd_peer_url" &>"$cluster_directory/etcd.log" &
    control_plane_pids=($!)
    kube-apiserver --etcd-servers "$etcd_client_url" --cert-dir "$cluster_directory" --secure-port "$port" \
        --bind-address 127.0.0.1 --advertise-address 127.0.0.1 --endpoint-reconciler-type none \
        --token-auth-file "$cluster_directory/tokens" --authorization-mode RBAC --allow-privileged "$feature_gates" \
        --runtime-config resource.k8s.io/v1alpha3=true \
        --service-cluster-ip-range 10.96.0.0/24 --service-account-issuer "https://127.0.0.1:$port" \
        --service-account-key-file "$cluster_directory/accounts.key" \
        --service-account-signing-key-file "$cluster_directory/accounts.key" &>"$cluster_directory/apiserver.log" &
    api_server_pid=$! api_url="https://127.0.0.1:$port"
    control_plane_pids+=("$api_server_pid")

    export KUBECONFIG="$cluster_directory/kubeconfig" KUBECACHEDIR="$cluster_directory/cache"
    {
        kubectl config set-cluster test --server "$api_url" \
            --certificate-authority "$cluster_directory/apiserver.crt"
        kubectl config set-credentials admin --token "$token"
        kubectl config set-context test --cluster test --user admin
        kubectl config use-context test
    } >/dev/null
    wait_until 120 kubectl get --raw /readyz

    kube-controller-manager --kubeconfig "$KUBECONFIG" --secure-port 0 --leader-elect=false \
        --controllers daemonset,garbagecollector,serviceaccount,resource-claim-controller &>"$cluster_directory/controllers.log" &
    control_plane_pids+=($!)
    kube-scheduler --kubeconfig "$KUBECONFIG" --secure-port 0 --leader-elect=false "$feature_gates" \
        &>"$cluster_directory/scheduler.log" &
    control_plane_pids+=($!)
    trap 'stop_cluster; release_resources' EXIT
    wait_until 120 kubectl get serviceaccount default
}

# Sends SIGKILL, since on SIGTERM the API server waits for its clients and for etcd.
stop_cluster() {
    kill -KILL "${control_plane_pids[@]}" || true
    wait "${control_plane_pids[@]}" || true
} 2>/dev/null

# add_node NAME LABEL=VALUE...
add_node() {
    jq -n --arg name "$1" '{apiVersion: "v1", kind: "Node", metadata: {name: $name}}' | kubectl create -f -
    kubectl label node "$@" kubernetes.io/os=linux
    kubectl patch node "$1" --subresource status \
        -p '{"status": {"allocatable": {"cpu": "1", "memory": "1Gi", "pods": "10"}}}'
    kubectl taint node "$1" node.kubernetes.io/not-ready-
} >/dev/null

# remove_node NAME: also deletes the node's pods, which the pod garbage collector would do only after a
# minute.
remove_node() {
    kubectl delete node "$1"
    kubectl delete pods --all-namespaces --field-selector "spec.nodeName=$1" --force
} &>/dev/null

# add_namespace NAME POD_SECURITY_LEVEL
add_namespace() {
    kubectl create namespace "$1"
    kubectl label namespace "$1" "pod-security.kubernetes.io/enforce=$2"
} >/dev/null

# add_monitoring_crd KIND: creates a stub of a Prometheus Operator CRD, with no field validation.
# validate_monitoring.py validates the fields.
add_monitoring_crd() {
    kubectl create -f - <<EOF
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: ${1,,}s.monitoring.coreos.com}
spec:
  group: monitoring.coreos.com
  scope: Namespaced
  names: {kind: $1, plural: ${1,,}s}
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}
EOF
    wait_until 30 kubectl get "${1,,}s"
} >/dev/null

# reap_pods NAMESPACE: completes the deletion of terminating pods, as a kubelet would.
reap_pods() {
    kubectl -n "$1" get pods -o json | jq -r '.items[].metadata | select(.deletionTimestamp).name' |
        xargs -r kubectl -n "$1" delete pod --force --ignore-not-found &>/dev/null
}

# list_pod_nodes NAMESPACE RELEASE: prints the nodes on which the release's pods are scheduled.
list_pod_nodes() {
    reap_pods "$1"
    kubectl -n "$1" get pods -l "app.kubernetes.io/instance=$2" -o json |
        jq -r '[.items[] | .spec.nodeName // "unscheduled"] | sort | join(" ")'
}

has_pods_on() {
    [ "$(list_pod_nodes "$1" "$2")" = "$3" ]
}

# assert_pod_nodes DESCRIPTION NAMESPACE RELEASE EXPECTED_NODES
assert_pod_nodes() {
    if ! (wait_until 60 has_pods_on "${@:2}"); then
        kubectl -n "$2" get events
        fail_check "$1: expected pods on [$4], found [$(list_pod_nodes "$2" "$3")]"
    fi
    echo "ok: $1"
}
