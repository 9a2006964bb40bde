{{- if .Values.health.nodeCondition }}
{{- $serviceAccountName := include "gpuwarden.getServiceAccountName" . }}
{{- $name := include "gpuwarden.getClusterScopedName" . }}
{{- $metadata := dict "name" $name "labels" (include "gpuwarden.renderLabels" (dict "root" .) | fromYaml) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- toYaml $metadata | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- toYaml $metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ quote $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ quote $serviceAccountName }}, namespace: {{ quote .Release.Namespace }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- toYaml $metadata | nindent 2 }}
  {{- /* Nodes are cluster-scoped, so their Events are created in the default namespace. */}}
  namespace: default
rules:
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- toYaml $metadata | nindent 2 }}
  namespace: default
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ quote $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ quote $serviceAccountName }}, namespace: {{ quote .Release.Namespace }}}
{{- if .Values.health.admissionPolicy }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- toYaml $metadata | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [UPDATE]
        resources: [nodes/status]
  matchConditions:
    - name: is-gpuwarden
      expression: request.userInfo.username == "system:serviceaccount:{{ .Release.Namespace }}:{{ $serviceAccountName }}"
  variables:
    - name: nodes
      expression: '[dyn(object), dyn(oldObject)]'
  validations:
    {{- /* The API server includes the node name in a pod-bound token. */}}
    - message: gpuwarden may change only the Node that its pod runs on
      reason: Forbidden
      expression: object.metadata.name in request.userInfo.?extra[?"authentication.kubernetes.io/node-name"].orValue([])
    {{- /*
    A status patch can also change labels and annotations. The expression compares object and oldObject in
    both directions, to detect added and removed keys.
    */}}
    - message: gpuwarden may change only the condition GpuUnhealthy
      reason: Forbidden
      expression: >-
        variables.nodes.all(a, variables.nodes.all(b,
        a.metadata.all(key, key in ["managedFields", "resourceVersion"] || key in b.metadata && a.metadata[key] == b.metadata[key]) &&
        a.status.all(key, key == "conditions" || key in b.status && a.status[key] == b.status[key]) &&
        a.status.?conditions.orValue([]).all(c, c.type == "GpuUnhealthy" || c in b.status.?conditions.orValue([]))))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- toYaml $metadata | nindent 2 }}
spec:
  policyName: {{ quote $name }}
  validationActions: [Deny]
{{- end }}
{{- end }}
