{{- include "gpuwarden.renderForEachDaemonSet" (list "gpuwarden.renderDaemonSet" .) }}

{{- define "gpuwarden.renderDaemonSet" -}}
{{- $privileges := include "gpuwarden.computePrivileges" . | fromYaml -}}
{{- $hasResourceClaim := include "gpuwarden.hasResourceClaim" . -}}
{{- $handOverSeconds := include "gpuwarden.getHandOverSeconds" . | int -}}
{{- $hostPaths := include "gpuwarden.listHostPaths" . | fromYaml -}}
{{- $pullSecrets := .Values.imagePullSecrets | default list -}}
{{- range .Values.image.pullSecrets }}{{ $pullSecrets = append $pullSecrets (dict "name" .) }}{{ end -}}
{{- $scheme := .Values.tls.secretName | empty | ternary "HTTP" "HTTPS" -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "gpuwarden.renderMetadata" (dict "root" . "name" (include "gpuwarden.getDaemonSetName" .)) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "gpuwarden.renderPodLabels" . | nindent 6 }}
  updateStrategy:
    {{- include "gpuwarden.renderUpdateStrategy" . | nindent 4 }}
  minReadySeconds: {{ int .Values.minReadySeconds }}
  template:
    metadata:
      labels:
        {{- merge (include "gpuwarden.renderPodLabels" . | fromYaml) (.Values.podLabels | default dict) (.Values.commonLabels | default dict) | toYaml | nindent 8 }}
      annotations:
        {{- /* The checksum excludes the policy. With policyUpdates: rollout, the ConfigMap name triggers the rollout. */}}
        checksum/config: {{ print (include "gpuwarden.renderStartupConfig" .) (include "gpuwarden.renderWebConfig" .) | sha256sum | quote }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      automountServiceAccountToken: {{ include "gpuwarden.usesApiServer" . | default false }}
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add .Values.terminationGracePeriodSeconds $handOverSeconds }}
      {{- if .Values.workloads.usage }}
      hostPID: true
      {{- end }}
      {{- if .Values.hostNetwork }}
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
      {{- if $hasResourceClaim }}
      resourceClaims:
        - name: gpus
          resourceClaimTemplateName: {{ include "gpuwarden.getClaimTemplateName" . }}
      {{- end }}
      {{- with include "gpuwarden.getRuntimeClassName" . }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      {{- with include "gpuwarden.getPriorityClassName" . }}
      priorityClassName: {{ quote . }}
      {{- end }}
      {{- with include "gpuwarden.getServiceAccountName" . }}
      serviceAccountName: {{ quote . }}
      {{- end }}
      {{- with $pullSecrets }}
      imagePullSecrets:
        {{- uniq . | toYaml | nindent 8 }}
      {{- end }}
      nodeSelector:
        {{- include "gpuwarden.renderNodeSelector" . | nindent 8 }}
      affinity:
        {{- include "gpuwarden.renderAffinity" . | nindent 8 }}
      {{- with .Values.tolerations }}
      tolerations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      securityContext:
        runAsNonRoot: {{ not $privileges.root }}
        runAsUser: {{ ternary 0 65532 $privileges.root }}
        runAsGroup: {{ ternary 0 65532 $privileges.root }}
        seccompProfile:
          type: RuntimeDefault
        {{- with .Values.seLinuxOptions }}
        seLinuxOptions:
          {{- toYaml . | nindent 10 }}
        {{- end }}
      containers:
        - name: gpuwarden
          image: {{ include "gpuwarden.getImage" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          env:
            {{- /* Environment variables, not flags, so that commands run by kubectl exec inherit them. */}}
            - name: GPUWARDEN_CONFIG
              value: /etc/gpuwarden/{{ include "gpuwarden.getConfigFileName" . }}
            {{- /* The pod's privileges depend on enforce.mode, so this variable prevents a reload from changing it. */}}
            - name: GPUWARDEN_ENFORCE__MODE
              value: {{ include "gpuwarden.getEnforceMode" . | quote }}
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            {{- if and .Values.nvidia.enabled (not $hasResourceClaim) }}
            - name: NVIDIA_VISIBLE_DEVICES
              value: all
            - name: NVIDIA_DRIVER_CAPABILITIES
              value: utility
            {{- if .Values.nvidia.mig }}
            - name: NVIDIA_MIG_MONITOR_DEVICES
              value: all
            {{- end }}
            {{- end }}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - name: metrics
              containerPort: {{ .Values.port }}
          livenessProbe:
            httpGet: {path: /healthz, port: metrics, scheme: {{ $scheme }}}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: metrics, scheme: {{ $scheme }}}
            timeoutSeconds: 5
            periodSeconds: 5
            failureThreshold: 6
          {{- if $handOverSeconds }}
          lifecycle:
            preStop:
              sleep: {seconds: {{ $handOverSeconds }}}
          {{- end }}
          {{- $resources := .Values.resources | default dict | deepCopy }}
          {{- if $hasResourceClaim }}{{ $_ := set $resources "claims" (list (dict "name" "gpus")) }}{{ end }}
          {{- with $resources }}
          resources:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          securityContext:
            readOnlyRootFilesystem: true
            {{- if $privileges.privileged }}
            privileged: true
            {{- else }}
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
              {{- if $privileges.sysAdmin }}
              add: [SYS_ADMIN]
              {{- end }}
            {{- end }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - name: config
              mountPath: /etc/gpuwarden
              readOnly: true
            {{- range $name, $volume := $hostPaths }}
            - name: {{ $name }}
              mountPath: {{ $volume.mountPath }}
              readOnly: {{ not $volume.isWritable }}
            {{- end }}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: config
          projected:
            sources:
              - configMap:
                  name: {{ include "gpuwarden.getConfigMapName" . }}
              {{- with .Values.tls.secretName }}
              - secret:
                  name: {{ quote . }}
              {{- end }}
        {{- range $name, $volume := $hostPaths }}
        - name: {{ $name }}
          hostPath:
            path: {{ quote $volume.hostPath }}
            type: Directory{{ if $volume.shouldCreate }}OrCreate{{ end }}
        {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- end }}
