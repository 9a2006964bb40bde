{{- if and (include "gpuwarden.usesApiServer" .) (not .Values.serviceAccountName) }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "gpuwarden.renderMetadata" (dict "root" .) | nindent 2 }}
automountServiceAccountToken: false
{{- end }}
