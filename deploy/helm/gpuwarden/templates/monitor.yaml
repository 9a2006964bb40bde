{{- if .Values.monitor.enabled }}
{{- $monitor := .Values.monitor -}}
{{- with pick ($monitor.tlsConfig | default dict) "caFile" "certFile" "keyFile" -}}
  {{- if eq $monitor.kind "PodMonitor" -}}
    {{- fail (printf "a PodMonitor does not support %s in monitor.tlsConfig: use ca, cert and keySecret, or monitor.kind: ServiceMonitor" (keys . | sortAlpha | join ", ")) -}}
  {{- end -}}
{{- end -}}
apiVersion: monitoring.coreos.com/v1
kind: {{ $monitor.kind }}
metadata:
  {{- include "gpuwarden.renderMetadata" (dict "root" . "labels" $monitor.labels) | nindent 2 }}
spec:
  selector:
    {{- include "gpuwarden.renderAllPodsSelector" . | nindent 4 }}
  {{ eq $monitor.kind "PodMonitor" | ternary "podMetricsEndpoints" "endpoints" }}:
    - port: metrics
      interval: {{ $monitor.interval }}
      {{- with $monitor.scrapeTimeout }}
      {{- /* The Prometheus Operator would ignore such a monitor. Helm compares durations only as times. */}}
      {{- $startTime := now }}
      {{- if (mustDateModify . $startTime).After (mustDateModify $monitor.interval $startTime) }}
      {{- fail (printf "monitor.scrapeTimeout (%s) must not exceed monitor.interval (%s)" . $monitor.interval) }}
      {{- end }}
      scrapeTimeout: {{ . }}
      {{- end }}
      {{- with .Values.tls.secretName }}
      {{- $tls := dict "serverName" (printf "%s.%s.svc" (include "gpuwarden.getName" $) $.Release.Namespace) }}
      {{- $_ := set $tls "ca" (dict "secret" (dict "name" . "key" "ca.crt")) }}
      {{- range $key, $value := $monitor.tlsConfig }}{{ $_ := set $tls $key $value }}{{ end }}
      {{- if $tls.caFile }}{{ $_ := unset $tls "ca" }}{{ end }}
      {{- if and $.Values.tls.requireClientCertificate (not (or $tls.cert $tls.certFile)) }}
      {{- fail "tls.requireClientCertificate requires a client certificate in monitor.tlsConfig (cert and keySecret)" }}
      {{- end }}
      scheme: https
      tlsConfig:
        {{- toYaml $tls | nindent 8 }}
      {{- end }}
      relabelings:
        - action: replace
          sourceLabels: [__meta_kubernetes_pod_node_name]
          targetLabel: instance
        - action: replace
          replacement: gpuwarden
          targetLabel: job
        {{- /*
        A node runs two pods during a rollout. exporter_pod distinguishes their series, so that a failure of
        either is visible.
        */}}
        - action: replace
          sourceLabels: [__meta_kubernetes_pod_name]
          targetLabel: exporter_pod
        {{- /*
        Drop the target labels that identify the exporter's pod. They would rename the workload labels to
        exported_*, or under honorLabels attribute every unallocated GPU and Slurm job to the exporter.
        */}}
        - action: labeldrop
          regex: namespace|pod|container|service|endpoint
        {{- with $monitor.relabelings }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      metricRelabelings:
        {{- /*
        Remove exporter_pod from GPU series, so that they continue across pod replacements. The regex has no
        capture group, so the label value becomes empty.
        */}}
        - action: replace
          sourceLabels: [__name__]
          regex: (?:gpu|DCGM)_.+
          targetLabel: exporter_pod
        {{- if or (has "dcgm" (.Values.compat | default list)) ((.Values.config).dcgm).counters }}
        {{- /*
        Under the Prometheus Operator's enforcedNamespaceLabel, namespace is the monitor's and Prometheus has
        already moved the workload's to exported_namespace. So copy a label only if the series has a pod and
        no exported_* value.
        */}}
        {{- range list "namespace" "pod" "container" }}
        - action: replace
          sourceLabels: [__name__, pod, exported_{{ . }}, {{ . }}]
          regex: DCGM_[^;]+;[^;]+;;(.+)
          targetLabel: exported_{{ . }}
        {{- end }}
        {{- end }}
        {{- with $monitor.metricRelabelings }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- end }}
