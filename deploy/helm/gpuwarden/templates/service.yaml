{{- if dig "enabled" true .Values.service }}
{{- include "gpuwarden.renderForEachDaemonSet" (list "gpuwarden.renderService" .) }}
{{- else if and .Values.monitor.enabled (eq .Values.monitor.kind "ServiceMonitor") }}
{{- fail "monitor.kind: ServiceMonitor requires service.enabled: true" }}
{{- end }}

{{- define "gpuwarden.renderService" -}}
{{- /* A fixed address or node port belongs to the main Service, so the canary's is always headless. */ -}}
{{- $service := .isCanary | default false | ternary (pick .Values.service "labels" "annotations" "port") .Values.service -}}
{{- $type := $service.type | default "ClusterIP" -}}
{{- $clusterIP := dig "clusterIP" "None" $service -}}
{{- if and $service.nodePort (eq $type "ClusterIP") }}{{ fail "service.nodePort requires service.type NodePort or LoadBalancer" }}{{ end -}}
apiVersion: v1
kind: Service
metadata:
  {{- include "gpuwarden.renderMetadata" (merge (dict "root" . "name" (include "gpuwarden.getDaemonSetName" .)) (pick $service "labels" "annotations")) | nindent 2 }}
spec:
  {{- if ne $type "ClusterIP" }}
  type: {{ $type }}
  {{- /* A request to a node must return the metrics of that node. */}}
  externalTrafficPolicy: Local
  {{- end }}
  {{- if and $clusterIP (or (ne $clusterIP "None") (eq $type "ClusterIP")) }}
  clusterIP: {{ $clusterIP }}
  {{- end }}
  {{- with $service.internalTrafficPolicy }}
  internalTrafficPolicy: {{ . }}
  {{- end }}
  {{- /* Scrape pods that are not Ready too, since their metrics report the cause. */}}
  publishNotReadyAddresses: true
  selector:
    {{- include "gpuwarden.renderPodLabels" . | nindent 4 }}
  ports:
    - name: metrics
      port: {{ $service.port | default .Values.port }}
      targetPort: metrics
      {{- with $service.nodePort }}
      nodePort: {{ . }}
      {{- end }}
{{- end }}
