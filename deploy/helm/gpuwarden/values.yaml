# Objects are named RELEASE-gpuwarden, or RELEASE if it contains "gpuwarden". nameOverride replaces
# "gpuwarden", and fullnameOverride the whole name. Neither changes the selector labels.
nameOverride: ""
fullnameOverride: ""
# Added to every object, and to the pods.
commonLabels: {}

image:
  # Required. No public image exists: build one and push it to your registry.
  repository: ""
  # Defaults to the chart's appVersion if empty.
  tag: ""
  # Such as sha256:0123... It takes precedence over tag.
  digest: ""
  pullPolicy: IfNotPresent
  # Names of image pull Secrets, in addition to imagePullSecrets.
  pullSecrets: []
imagePullSecrets: []
# - name: registry

enforce:
  # "off", "dry-run" or "on". A change replaces the pods, since their privileges differ.
  mode: "off"
  # The remaining keys are those of the config file's [enforce] section. A rule that matches a namespace or a
  # pod requires workloads.pods.
  on_exit: keep-caps
  rules: []
  # - match: {name: "*H100*", namespace: "inference-*"}
  #   sm: 1410
  power_caps: []
  # - match: {name: "*H100*"}
  #   at_most: 600
  # - total_at_most: 4000  # Watts, divided among the matching GPUs of each node.

# How a change to enforce is deployed. "rollout" replaces the pods in sequence, and stalls at the first pod
# that rejects the policy. "reload" makes all running pods reload it immediately, except for enforce.mode. A
# pod that rejects it keeps its previous policy, but its replacement is not Ready.
# The config file's name includes the mode, so that an enforcing pod never loads a dry-run policy. After a
# mode change under "reload", an old pod therefore reports gpuwarden_config_last_reload_successful 0, and its
# container cannot restart, until the pod is replaced.
policyUpdates: rollout

# An additional power cap with an expiry time (until). Running pods reload it, so it requires no rollout.
# It has the keys of an entry of enforce.power_caps, and also applies to the canary. Each node ends it by its
# own clock, and the value may stay set afterwards.
fleetCap: {}
#   at_most: 80%
#   until: "2027-03-01T18:00:00Z"

# A second DaemonSet, for nodes labelled gpuwarden/canary, that differs only in its policy.
canary:
  # Changing this value replaces the main DaemonSet's pods, so keep it true between canary tests.
  enabled: false
  # Each key overrides the same key of enforce. A change replaces only the canary's pods. If enforce.mode is
  # "on", mode must be too, or the canary nodes would lose their caps. If it is "off", the canary acts as soon
  # as its node is labelled standby.
  enforce: {}

journal:
  # Store the journal on the host even when enforce.mode is off, so that the original clocks persist across
  # pods and commands on the host can connect to the pod. null defaults to workloads.pods, which already
  # requires uid 0 and a hostPath volume. A pod with the host's journal also mounts /var/lib/gpuwarden, which
  # keeps each card's faults across reboots. Otherwise the journal is in /dev/shm: a replacement pod starts
  # after the old one exits, takes the current clocks as the originals, and has no record of faults or lost
  # GPUs.
  onHost: null
  hostPath: /run/gpuwarden

nvidia:
  enabled: true
  # Set to "" if NVIDIA's container runtime is the node's default.
  runtimeClassName: nvidia
  # Read the memory and activity of MIG instances, and receive XID events, which require privileges in MIG
  # mode. Adds CAP_SYS_ADMIN, without which the container toolkit withholds the MIG monitor device.
  mig: false
  # Add CAP_SYS_ADMIN unconditionally, for a container toolkit that exposes GPUs only to containers that
  # have it.
  sysAdmin: false
  # Add nvidia.com/gpu.deploy.client to nodeSelector, so that the GPU Operator waits for the pod to exit before
  # a MIG change or a driver upgrade. Only nodes that GPU Operator 26.7 or later manages then get a pod. null
  # means true if the cluster has that release's GPUCluster API, and neither dra nor amd.enabled is set.
  operatorClient: null
  # Schedule only on nodes in the GPU Operator's DRA mode, and access the GPUs through an admin-access
  # resource claim, with no runtime class. Requires Kubernetes 1.34 or later. The claim takes no GPU from a
  # workload, and tolerates device taints: NoSchedule, and from Kubernetes 1.36 also NoExecute.
  dra: false
  # The DeviceClass of that claim. If empty, the chart creates one for whole GPUs and existing MIG devices.
  # Kubernetes limits a claim to 32 devices, so a node with more requires a class that selects fewer.
  deviceClassName: ""
  # A pod is scheduled on each node that has any of these labels. Set a label to null to remove it.
  nodeLabels:
    nvidia.com/gpu.present: "true"
    feature.node.kubernetes.io/pci-10de.present: "true"

amd:
  enabled: false
  nodeLabels:
    feature.node.kubernetes.io/amd-gpu: "true"
    feature.node.kubernetes.io/amd-vgpu: "true"

# Exposes all host devices to the container. Required on AMD to read KFD and to enforce. Without
# KFD there are no processes (and so no workloads.usage), no gpu_target_info or gpu_cores, no attribution of
# partitions to pods, and no maximum or default clock for an Instinct that is found at the "manual" level.
privileged: false

# With SELinux in enforcing mode, {type: spc_t} allows an unprivileged pod to access its hostPath volumes.
seLinuxOptions: {}

health:
  # Read the kernel log, the only source of SXIDs, of some XIDs (such as 119 before driver 565), and of faults
  # from before the pod started. true makes the container privileged, since a hostPath volume does not let it
  # open /dev/kmsg. null defaults to the value of privileged.
  kernelLog: null
  # A node with fewer GPUs than expectGpus is reported as failed. 0 disables the check. Install one
  # release for each node size.
  expectGpus: 0
  # Each entry sets the severity of one xid, sxid or fault to ignore, degraded or failed, for example
  # {xid: 109, severity: degraded}. policyUpdates determines how a change is applied.
  overrides: []
  # Maintain the GpuUnhealthy condition on the pod's Node, and create an Event when its reason changes. Adds
  # a service account token with permission to patch nodes/status, and to create Events in the default
  # namespace. The pod uses only its in-cluster credentials, never a kubeconfig.
  nodeCondition: false
  # With nodeCondition, restrict each pod to the GpuUnhealthy condition of its own Node. If false, a pod can
  # patch the status and labels of every Node. Requires Kubernetes 1.30 or later.
  admissionPolicy: true

workloads:
  # Export gpu_allocation_info from the kubelet's pod-resources socket, which requires uid 0.
  pods: true
  podResourcesDir: /var/lib/kubelet/pod-resources
  # Export the GPU memory and utilization of each pod. Adds hostPID, and mounts /var/log/containers
  # read-only, of which only the file names are read.
  usage: false
  # The pod labels to export in gpu_workload_labels_info, such as [team] for label_team.
  podLabels: []
  # Read HAMi's GPU allocations from pod annotations. This, podLabels, config.dcgm.pod_labels and
  # config.dcgm.pod_uid each add a service account token with permission to list and watch all pods. A pod
  # requests only those of its own node.
  hami: false

# Wildcard patterns of metric names. An empty include selects every metric.
metrics:
  include: []
  exclude: []

otlp:
  # Also push the metrics to this OTLP/HTTP receiver, such as http://collector.monitoring.svc:4318. Set any
  # OTEL_* variables in extraEnv.
  endpoint: ""

# [dcgm] also exports dcgm-exporter's metric names, and adds their exported_* labels in the monitor.
compat: []

# Any other keys of the config file. A change replaces the pods.
config:
  poll:
    # Exit when the driver has been down this long. A container that has lost device access, or started
    # before the driver, regains access only by restarting.
    exit_after_down: 2m

port: 9400

# Listen on the node's network, where port must be free (dcgm-exporter also uses 9400). Two pods cannot share
# the port, so an update stops the old pod first, which restores every setting except the power caps.
# Incompatible with canary and networkPolicy.
hostNetwork: false

tls:
  # A Secret with tls.crt, tls.key and ca.crt. A renewed certificate needs no restart.
  secretName: ""
  # Accept only clients whose certificate is signed by the Secret's ca.crt.
  requireClientCertificate: false

service:
  enabled: true
  # ClusterIP, NodePort or LoadBalancer. The last two route a request only to the pod on the receiving node.
  type: ClusterIP
  # None makes a ClusterIP Service headless, since each pod serves only its own node's metrics. "" allocates
  # an address. The field is immutable, so delete the Service before changing this value or type.
  clusterIP: None
  # null defaults to the value of port.
  port: null
  nodePort: null
  # Local routes a request to the pod on the client's node. It has no effect on a headless Service.
  internalTrafficPolicy: ""
  labels: {}
  annotations: {}

# A ServiceMonitor or PodMonitor for the Prometheus Operator.
monitor:
  enabled: false
  # ServiceMonitor or PodMonitor.
  kind: ServiceMonitor
  labels: {}
  interval: 15s
  # At most interval. Defaults to Prometheus's own timeout if empty.
  scrapeTimeout: ""
  # Overrides the default TLS settings: the Secret's ca.crt as the CA, and the Service's DNS name as
  # serverName. With tls.requireClientCertificate, set cert and keySecret to Prometheus's certificate. A
  # PodMonitor does not support caFile, certFile or keyFile.
  tlsConfig: {}
  # Appended to the chart's relabelings and metricRelabelings.
  relabelings: []
  metricRelabelings: []

prometheusRule:
  enabled: false
  labels: {}
  # The default keep_firing_for of each GPU alert that has a `for` duration, so that a firing alert survives
  # the scrape gap of a pod replacement. It also delays the resolution. Requires Prometheus 2.42 or later.
  # "" disables it.
  keepFiringFor: 1m
  # The URL at which the docs/ directory is served. It replaces "docs/" in each alert's runbook_url.
  runbookBaseUrl: ""
  # Overrides keyed by alert name: enabled, expr, for, keep_firing_for, labels and annotations.
  alerts: {}
  #   GpuClockDrift: {for: 1h, labels: {severity: info}}
  #   GpuwardenDown: {enabled: false}

# One ConfigMap for each dashboard, for Grafana's sidecar.
dashboards:
  enabled: false
  labels:
    grafana_dashboard: "1"
  annotations: {}

# Allows ingress only from the peers in networkPolicy.from to the metrics port, and only the egress below.
networkPolicy:
  enabled: false
  from:
    - namespaceSelector:
        matchLabels:
          kubernetes.io/metadata.name: monitoring
  # Allowed only if the pod has a service account token.
  # "kubectl get endpointslice kubernetes -n default" lists the API server's addresses and port.
  apiServer:
    # Peers, such as an ipBlock. Empty means any address.
    to: []
    ports: [443, 6443]
  # Allowed only with otlp.endpoint, together with DNS on port 53 of any address.
  otlp:
    to: []
    # Empty means the port of otlp.endpoint. Set it if the receiver's Service has a different targetPort.
    ports: []
  # Additional egress rules.
  extraEgress: []

# Sized for 8 GPUs from measurements of one H100 and of the 8-GPU demo. No real 8-GPU node has been measured,
# and a pod that is OOM-killed restores nothing, so the limit allows for NVML's memory once per GPU. There is
# no CPU limit, since CPU throttling during a poll would be reported as driver latency.
resources:
  requests:
    cpu: 25m
    memory: 64Mi
  limits:
    memory: 256Mi

# Each further restricts the nodes that nodeLabels selects. nodeExpressions is a list of matchExpressions.
nodeSelector: {}
nodeExpressions: []
affinity: {}

# Overrides nvidia.runtimeClassName, and also applies to AMD and DRA nodes. "" means no runtime class.
runtimeClassName: null

# Tolerate all taints, since an evicted pod would remove its power caps and stop reporting on an unhealthy
# node. If you narrow this, keep any NoExecute taint that your remediation adds, or no pod reports the recovery.
tolerations:
  - operator: Exists

# Each new pod starts while the old pod is running, and takes over without changing any GPU setting.
updateStrategy:
  type: RollingUpdate
  rollingUpdate:
    # The number or percentage of nodes that are updated concurrently.
    maxSurge: 1
    # A non-zero value disables maxSurge: the old pod then restores all but the power caps before the new pod
    # starts. Set handOverSeconds to 0 with it. Remove the caps before turning enforce.mode off, since the new
    # pod cannot remove them.
    maxUnavailable: 0

# The time for which a new pod must be Ready before the old pod is terminated.
minReadySeconds: 10

# The time for which a deleted pod continues to enforce, so that a replacement can start and take over. It
# is added to terminationGracePeriodSeconds. Ignored before Kubernetes 1.30.
handOverSeconds: 15

# The restore on exit is retried until poll.hang_timeout elapses without a successful write. This value must
# exceed that timeout plus the duration of the writes.
terminationGracePeriodSeconds: 300

# The name of an existing PriorityClass. If empty, the chart creates one from priorityClass.
priorityClassName: ""
# A high priority protects the pod from preemption and early eviction. The pod never preempts a workload.
priorityClass:
  create: true
  value: 1000000000

# The name of an existing ServiceAccount. If empty, the chart creates one when the pod uses the API server.
serviceAccountName: ""
podLabels: {}
podAnnotations: {}
extraEnv: []
extraVolumes: []
extraVolumeMounts: []
