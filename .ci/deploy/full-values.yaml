# Enables every optional feature of the chart, except hostNetwork, which conflicts with others, and OTLP, which
# requires a receiver.
enforce:
  # Unquoted, to test that the YAML boolean is accepted.
  mode: on
  max_corrections: 3
  window: 5m
  rules:
    - match: {name: "*H100*", vendor: nvidia, index: 0}
      sm: 1410
      memory: max
      power_limit_watts: 600
    - match: {namespace: "inference-*", pod: "server-?"}
      sm: original
    - match: {namespace: decode}
      sm_at_most: 1200
  power_caps:
    - {match: {name: "*H100*"}, at_most: 650}
    - {at_most: 95%, until: 2030-03-01T18:00:00+01:00}
    - {total_at_most: 5kW}
fleetCap: {at_most: 80%, until: "2020-03-01T18:00:00Z"}
canary: {enabled: true}
nvidia: {mig: true}
health: {nodeCondition: true, expectGpus: 8}
workloads: {usage: true, podLabels: [team], hami: true}
metrics: {include: ["gpu*", "DCGM_*"], exclude: ["gpu_temperature_*"]}
commonLabels: {owner: platform}
compat: [dcgm]
config:
  log: {format: json}
  metrics: {peak_power_window: 30s}
  web: {max_connections: 64}
  workloads: {max_processes: 16}
tls: {secretName: gpuwarden-tls, requireClientCertificate: true}
monitor:
  enabled: true
  labels: {release: prometheus}
  scrapeTimeout: 10s
  tlsConfig:
    cert:
      secret: {name: scraper, key: tls.crt}
    keySecret: {name: scraper, key: tls.key}
prometheusRule: {enabled: true}
dashboards: {enabled: true}
networkPolicy:
  enabled: true
  apiServer:
    to: [{ipBlock: {cidr: 192.0.2.1/32}}]
image:
  pullSecrets: [registry]
podLabels: {team: gpu}
podAnnotations: {owner: gpu}
extraEnv:
  - {name: GPUWARDEN_LOG__LEVEL, value: warn}
extraVolumes:
  - {name: extra, emptyDir: {}}
extraVolumeMounts:
  - {name: extra, mountPath: /extra}
