{{- if and .Values.priorityClass.create (not .Values.priorityClassName) }}
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: {{ include "gpuwarden.getClusterScopedName" . }}
  labels:
    {{- include "gpuwarden.renderLabels" (dict "root" .) | nindent 4 }}
value: {{ int .Values.priorityClass.value }}
{{- /* Prevents the surge pod of a rollout from preempting a workload. */}}
preemptionPolicy: Never
{{- end }}
