#!/usr/bin/env bash
# generate.sh [OUTPUT_DIRECTORY]: renders the plain manifests from the chart. OUTPUT_DIRECTORY defaults to
# this script's directory.
set -euo pipefail
script_directory="$(dirname "$0")"
output_directory="${1:-$script_directory}"

# generate_variant NAME HELM_FLAG...
generate_variant() {
    local variant_directory="$output_directory/$1" notice="# Generated from the Helm chart by deploy/kubernetes/generate.sh."
    shift
    mkdir -p "$variant_directory"
    cat >"$variant_directory/kustomization.yaml" <<EOF
$notice
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [gpuwarden.yaml]
EOF
    cat >"$variant_directory/gpuwarden.yaml" <<EOF
$notice
apiVersion: v1
kind: Namespace
metadata:
  name: gpuwarden
  labels:
    # The baseline Pod Security level forbids hostPath volumes.
    pod-security.kubernetes.io/enforce: privileged
EOF
    # policyUpdates=reload omits the content hash from the ConfigMap name, which Kustomize patches refer to.
    helm template gpuwarden "$script_directory/../helm/gpuwarden" --namespace gpuwarden \
        --set image.repository=localhost/gpuwarden,policyUpdates=reload "$@" |
        grep -vE '^(# Source: .*)?$' >>"$variant_directory/gpuwarden.yaml"
}

generate_variant monitor
generate_variant enforce --set enforce.mode=on
generate_variant amd --values "$script_directory/../helm/gpuwarden/values-amd.yaml"
