# Generated from the Helm chart by deploy/kubernetes/generate.sh.
apiVersion: v1
kind: Namespace
metadata:
  name: gpuwarden
  labels:
    # The baseline Pod Security level forbids hostPath volumes.
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: gpuwarden.gpuwarden
  labels:
    app.kubernetes.io/instance: gpuwarden
    app.kubernetes.io/name: gpuwarden
value: 1000000000
preemptionPolicy: Never
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: gpuwarden
  namespace: "gpuwarden"
  labels:
    app.kubernetes.io/component: config
    app.kubernetes.io/instance: gpuwarden
    app.kubernetes.io/name: gpuwarden
data:
  config-off.yaml: |
    compat: []
    health:
      kernel_log: /dev/kmsg
    listen: :9400
    poll:
      exit_after_down: 2m
    standby: true
    state_dir: /run/gpuwarden
    enforce:
      on_exit: keep-caps
      rules: []
---
apiVersion: v1
kind: Service
metadata:
  name: gpuwarden
  namespace: "gpuwarden"
  labels:
    app.kubernetes.io/instance: gpuwarden
    app.kubernetes.io/name: gpuwarden
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: gpuwarden
    app.kubernetes.io/instance: "gpuwarden"
  ports:
    - name: metrics
      port: 9400
      targetPort: metrics
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: gpuwarden
  namespace: "gpuwarden"
  labels:
    app.kubernetes.io/instance: gpuwarden
    app.kubernetes.io/name: gpuwarden
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: gpuwarden
      app.kubernetes.io/instance: "gpuwarden"
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  minReadySeconds: 10
  template:
    metadata:
      labels:
        app.kubernetes.io/instance: gpuwarden
        app.kubernetes.io/name: gpuwarden
      annotations:
        checksum/config: "af731d56e4b749b3b7ac82096c4519a12974ac2836bba815fd4bade503382569"
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 300
      priorityClassName: "gpuwarden.gpuwarden"
      nodeSelector:
        kubernetes.io/os: linux
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
            - matchExpressions:
              - key: feature.node.kubernetes.io/amd-gpu
                operator: In
                values:
                - "true"
            - matchExpressions:
              - key: feature.node.kubernetes.io/amd-vgpu
                operator: In
                values:
                - "true"
      tolerations:
        - operator: Exists
      securityContext:
        runAsNonRoot: false
        runAsUser: 0
        runAsGroup: 0
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: gpuwarden
          image: "localhost/gpuwarden:0.3.0"
          imagePullPolicy: IfNotPresent
          env:
            - name: GPUWARDEN_CONFIG
              value: /etc/gpuwarden/config-off.yaml
            - name: GPUWARDEN_ENFORCE__MODE
              value: "off"
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
          ports:
            - name: metrics
              containerPort: 9400
          livenessProbe:
            httpGet: {path: /healthz, port: metrics, scheme: HTTP}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: metrics, scheme: HTTP}
            timeoutSeconds: 5
            periodSeconds: 5
            failureThreshold: 6
          resources:
            limits:
              memory: 256Mi
            requests:
              cpu: 25m
              memory: 64Mi
          securityContext:
            readOnlyRootFilesystem: true
            privileged: true
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - name: config
              mountPath: /etc/gpuwarden
              readOnly: true
            - name: data
              mountPath: /var/lib/gpuwarden
              readOnly: false
            - name: journal
              mountPath: /run/gpuwarden
              readOnly: false
            - name: pod-resources
              mountPath: /var/lib/kubelet/pod-resources
              readOnly: true
      volumes:
        - name: config
          projected:
            sources:
              - configMap:
                  name: gpuwarden
        - name: data
          hostPath:
            path: "/var/lib/gpuwarden"
            type: DirectoryOrCreate
        - name: journal
          hostPath:
            path: "/run/gpuwarden"
            type: DirectoryOrCreate
        - name: pod-resources
          hostPath:
            path: "/var/lib/kubelet/pod-resources"
            type: Directory
