{{- if .Values.networkPolicy.enabled }}
{{- if .Values.hostNetwork }}{{ fail "networkPolicy.enabled requires hostNetwork: false, since a NetworkPolicy does not apply to the host's network" }}{{ end }}
{{- $egress := list }}
{{- if include "gpuwarden.usesApiServer" . }}
  {{- $egress = append $egress (include "gpuwarden.renderEgressRule" .Values.networkPolicy.apiServer | fromYaml) }}
{{- end }}
{{- with (.Values.otlp).endpoint }}
  {{- $url := urlParse . }}
  {{- $port := regexFind ":[0-9]+$" $url.host | trimPrefix ":" | default (eq $url.scheme "https" | ternary "443" "80") | atoi }}
  {{- $receiver := $.Values.networkPolicy.otlp | default dict }}
  {{- $egress = append $egress (include "gpuwarden.renderEgressRule" (dict "to" $receiver.to "ports" ($receiver.ports | default (list $port))) | fromYaml) }}
  {{- /* DNS, to resolve the receiver's name. */}}
  {{- $egress = append $egress (dict "ports" (list (dict "port" 53 "protocol" "UDP") (dict "port" 53 "protocol" "TCP"))) }}
{{- end }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "gpuwarden.renderMetadata" (dict "root" .) | nindent 2 }}
spec:
  podSelector:
    {{- include "gpuwarden.renderAllPodsSelector" . | nindent 4 }}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        {{- toYaml .Values.networkPolicy.from | nindent 8 }}
      ports:
        - port: {{ .Values.port }}
          protocol: TCP
  {{- with concat $egress (.Values.networkPolicy.extraEgress | default list) }}
  egress:
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}

{{/* Takes a dict with ports (TCP port numbers) and to (peers, or empty for any address). */}}
{{- define "gpuwarden.renderEgressRule" -}}
ports:
  {{- range .ports }}
  - {port: {{ . }}, protocol: TCP}
  {{- end }}
{{- with .to }}
to:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}
