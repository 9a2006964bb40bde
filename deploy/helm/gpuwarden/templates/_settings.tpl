{{/* enforce.mode as a string. YAML parses an unquoted on or off as a boolean. */}}
{{- define "gpuwarden.getEnforceMode" -}}
{{- $mode := .Values.enforce.mode -}}
{{- if kindIs "bool" $mode }}{{ ternary "on" "off" $mode }}{{ else }}{{ $mode }}{{ end -}}
{{- end }}

{{/* The config file name. It includes enforce.mode, so that a pod never reloads the policy of another mode. */}}
{{- define "gpuwarden.getConfigFileName" -}}
config-{{ include "gpuwarden.getEnforceMode" . }}.yaml
{{- end }}

{{/* Returns "true" if the pod accesses its GPUs through a DRA resource claim, otherwise an empty string. */}}
{{- define "gpuwarden.hasResourceClaim" -}}
{{- if and .Values.nvidia.enabled .Values.nvidia.dra }}true{{ end -}}
{{- end }}

{{/* Returns "true" if the pod watches its node's pods through the API server, otherwise an empty string. */}}
{{- define "gpuwarden.watchesPods" -}}
{{- $dcgm := (.Values.config).dcgm | default dict -}}
{{- if or .Values.workloads.podLabels .Values.workloads.hami $dcgm.pod_labels $dcgm.pod_uid }}true{{ end -}}
{{- end }}

{{/* Returns "true" if the pod requires a service account token, otherwise an empty string. */}}
{{- define "gpuwarden.usesApiServer" -}}
{{- if or .Values.health.nodeCondition (include "gpuwarden.watchesPods" .) }}true{{ end -}}
{{- end }}

{{/* The host access that the values require, as a YAML map. All of the pod's privileges are derived from it. */}}
{{- define "gpuwarden.computePrivileges" -}}
{{- $mode := include "gpuwarden.getEnforceMode" . -}}
{{- $readsKernelLog := kindIs "bool" .Values.health.kernelLog | ternary .Values.health.kernelLog .Values.privileged -}}
{{- /* /dev/kmsg requires a privileged container, since a hostPath mount does not add it to the device cgroup. */ -}}
{{- $isPrivileged := or .Values.privileged $readsKernelLog -}}
{{- if and .Values.amd.enabled (ne $mode "off") (not $isPrivileged) -}}
  {{- fail "enforce.mode on or dry-run with amd.enabled requires privileged: true, since rules are validated against the rated clock in KFD" -}}
{{- end -}}
{{- $isJournalOnHost := kindIs "bool" .Values.journal.onHost | ternary .Values.journal.onHost .Values.workloads.pods -}}
{{- $mountsJournal := or $isJournalOnHost (ne $mode "off") -}}
{{- $hasSysAdmin := and .Values.nvidia.enabled (or .Values.nvidia.mig .Values.nvidia.sysAdmin (eq $mode "on")) -}}
hostJournal: {{ $mountsJournal }}
kernelLog: {{ $readsKernelLog }}
privileged: {{ $isPrivileged }}
sysAdmin: {{ $hasSysAdmin }}
sysfs: {{ and .Values.amd.enabled (eq $mode "on") }}
root: {{ or $mountsJournal $hasSysAdmin $isPrivileged .Values.workloads.pods .Values.workloads.usage }}
{{- end }}

{{/* Renders the config keys that are read only at startup. */}}
{{- define "gpuwarden.renderStartupConfig" -}}
{{- $privileges := include "gpuwarden.computePrivileges" . | fromYaml -}}
{{- $config := dict "listen" (printf ":%d" (int .Values.port)) "compat" (.Values.compat | default list) -}}
{{- /*
gpuwarden rejects an emptyDir as state_dir, since it is world-writable. /dev/shm has the sticky bit and the
same lifetime.
*/ -}}
{{- $_ := set $config "state_dir" (ternary "/run/gpuwarden" "/dev/shm/gpuwarden" $privileges.hostJournal) -}}
{{- /* With standby, only the older of two pods on a node exports GPU metrics. */ -}}
{{- if $privileges.hostJournal }}{{ $_ := set $config "standby" true }}{{ end -}}
{{- $health := dict "kernel_log" ($privileges.kernelLog | ternary "/dev/kmsg" "/dev/null") -}}
{{- with .Values.health.expectGpus }}{{ $_ := set $health "expect_gpus" (int .) }}{{ end -}}
{{- if .Values.health.nodeCondition }}{{ $_ := set $health "node_condition" true }}{{ end -}}
{{- $_ := set $config "health" $health -}}
{{- if $privileges.sysfs }}{{ $_ := set $config "sysfs" "/host/sys" }}{{ end -}}
{{- if .Values.tls.secretName }}{{ $_ := set $config "web" (dict "config_file" "/etc/gpuwarden/web.yaml") }}{{ end -}}
{{- $workloads := dict -}}
{{- with .Values.workloads.podLabels }}{{ $_ := set $workloads "pod_labels" . }}{{ end -}}
{{- if .Values.workloads.hami }}{{ $_ := set $workloads "hami" true }}{{ end -}}
{{- with $workloads }}{{ $_ := set $config "workloads" . }}{{ end -}}
{{- $metrics := dict -}}
{{- range $key, $patterns := .Values.metrics }}{{ if $patterns }}{{ $_ := set $metrics $key $patterns }}{{ end }}{{ end -}}
{{- with $metrics }}{{ $_ := set $config "metrics" . }}{{ end -}}
{{- with (.Values.otlp).endpoint }}{{ $_ := set $config "otlp" (dict "endpoint" .) }}{{ end -}}
{{- $config = merge $config (.Values.config | default dict | deepCopy) -}}
{{- if include "gpuwarden.hasResourceClaim" . -}}
  {{- /*
  Exclude the release namespace, or the pod's own resource claim would be reported as an allocation of every
  GPU.
  */ -}}
  {{- $systemNamespaces := dig "workloads" "system_namespaces" (list "gpu-operator" "nvidia-gpu-operator" "nvidia-device-plugin") $config -}}
  {{- $config = mergeOverwrite $config (dict "workloads" (dict "system_namespaces" (append $systemNamespaces .Release.Namespace | uniq))) -}}
{{- end -}}
{{- toYaml $config -}}
{{- end }}

{{- define "gpuwarden.renderWebConfig" -}}
{{- if .Values.tls.secretName -}}
tls_server_config:
  cert_file: tls.crt
  key_file: tls.key
  {{- if .Values.tls.requireClientCertificate }}
  client_ca_file: ca.crt
  client_auth_type: RequireAndVerifyClientCert
  {{- end }}
{{- else if .Values.tls.requireClientCertificate -}}
{{- fail "tls.requireClientCertificate requires tls.secretName" -}}
{{- end -}}
{{- end }}
