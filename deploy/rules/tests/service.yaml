# Tests the alerts for the exporter and its driver backends.
# Each ALERTS query matches all firing alerts, so an unexpected alert fails the test.
rule_files: [../gpuwarden.rules.yaml]
evaluation_interval: 1m
tests:
  - name: GpuwardenDown fires only for gpuwarden targets, until they are removed
    interval: 1m
    input_series:
      - {series: 'up{instance="a", job="any"}', values: 1x4 0x195 stale}
      - {series: 'gpuwarden_build_info{instance="a", job="any"}', values: 1x4 stale}
      # Another exporter under the same job, and a short restart.
      - {series: 'up{instance="other", job="any"}', values: 0x210}
      - {series: 'up{instance="restart", job="any"}', values: 1 1 0 0 1x210}
      - {series: 'gpuwarden_build_info{instance="restart", job="any"}', values: 1 1 stale _ 1x210}
    alert_rule_test:
      - {eval_time: 9m, alertname: GpuwardenDown, exp_alerts: []}
      - {eval_time: 205m, alertname: GpuwardenDown, exp_alerts: []}
    promql_expr_test:
      - eval_time: 11m
        expr: count by (alertname, severity, instance) (ALERTS{alertstate="firing"})
        exp_samples:
          - {labels: '{alertname="GpuwardenDown", severity="critical", instance="a"}', value: 1}
      - eval_time: 195m
        expr: count by (alertname, severity, instance) (ALERTS{alertstate="firing"})
        exp_samples:
          - {labels: '{alertname="GpuwardenDown", severity="critical", instance="a"}', value: 1}

  - name: a target that was never up is identified by its job name
    interval: 1m
    input_series:
      - {series: 'up{instance="a", job="monitoring/gpuwarden"}', values: 0x10}
    promql_expr_test:
      - eval_time: 6m
        expr: count by (alertname, severity, instance) (ALERTS{alertstate="firing"})
        exp_samples:
          - {labels: '{alertname="GpuwardenDown", severity="critical", instance="a"}', value: 1}

  - name: GpuwardenBackendDown suppresses only the GPU alerts of its own vendor
    interval: 1m
    input_series:
      - {series: 'gpuwarden_backend_up{instance="a", backend="nvidia"}', values: 0x20}
      - {series: 'gpuwarden_backend_up{instance="a", backend="amd"}', values: 1x20}
      - {series: 'gpuwarden_detached{instance="a"}', values: 0x20}
      - {series: 'gpu_health_state{instance="a", gpu="0", uuid="n0", state="unknown"}', values: 1x20}
      - {series: 'gpu_info{instance="a", gpu="0", uuid="n0", vendor="nvidia"}', values: 1x20}
      - {series: 'gpu_fault_info{instance="a", gpu="0", uuid="a0", fault="lost", severity="failed", action="reboot"}', values: 1x20}
      - {series: 'gpu_info{instance="a", gpu="0", uuid="a0", vendor="amd"}', values: 1x20}
    alert_rule_test:
      - {eval_time: 4m, alertname: GpuwardenBackendDown, exp_alerts: []}
    promql_expr_test:
      - eval_time: 16m
        expr: count by (alertname, severity, backend, uuid) (ALERTS{alertstate="firing"})
        exp_samples:
          - {labels: '{alertname="GpuwardenBackendDown", severity="critical", backend="nvidia"}', value: 1}
          - {labels: '{alertname="GpuFailed", severity="critical", uuid="a0"}', value: 1}

  - name: GpuwardenBackendDown fires continuously during a restart loop
    interval: 1m
    input_series:
      - {series: 'up{instance="a", exporter_pod="new"}', values: 1 1 0 1 1 0 0 1 1 0 0 0 0 1 1 1 1}
      - {series: 'gpuwarden_backend_up{instance="a", exporter_pod="new", backend="nvidia"}', values: 0 0 stale 0 0 stale _ 0 0 stale _ _ _ 0 0 1 1}
      # The previous pod of the rollout is still healthy.
      - {series: 'up{instance="a", exporter_pod="old"}', values: 1x16}
      - {series: 'gpuwarden_backend_up{instance="a", exporter_pod="old", backend="nvidia"}', values: 1x16}
      # A pod that was deleted, and a node that was detached and then rebooted.
      - {series: 'up{instance="b"}', values: 1 1 stale}
      - {series: 'gpuwarden_backend_up{instance="b", backend="nvidia"}', values: 0 0 stale}
      - {series: 'up{instance="c"}', values: 1 1 0x14}
      - {series: 'gpuwarden_backend_up{instance="c", backend="nvidia"}', values: 0 0 stale}
      - {series: 'gpuwarden_detached{instance="c"}', values: 1 1 stale}
    alert_rule_test:
      - {eval_time: 15m, alertname: GpuwardenBackendDown, exp_alerts: []}
    promql_expr_test:
      - eval_time: 14m
        expr: count by (alertname, instance, exporter_pod) (count_over_time(ALERTS{alertstate="firing"}[14m]))
        exp_samples:
          - {labels: '{alertname="GpuwardenBackendDown", instance="a", exporter_pod="new"}', value: 1}
      - eval_time: 14m
        expr: sum(count_over_time(ALERTS{alertstate="firing"}[14m]))
        exp_samples:
          - {labels: '{}', value: 10}

  - name: a detached node fires only GpuwardenLeftDetached, after 1h
    interval: 1m
    input_series:
      - {series: 'gpuwarden_detached{instance="a"}', values: 1x70}
      - {series: 'gpuwarden_backend_up{instance="a", backend="nvidia"}', values: 0x70}
      - {series: 'gpu_up{instance="a", gpu="0", uuid="g0"}', values: 0x70}
      - {series: 'gpu_health_state{instance="a", gpu="0", uuid="g0", state="unknown"}', values: 1x70}
    alert_rule_test:
      - {eval_time: 59m, alertname: GpuwardenLeftDetached, exp_alerts: []}
      - {eval_time: 59m, alertname: GpuwardenBackendDown, exp_alerts: []}
      - {eval_time: 59m, alertname: GpuHealthUnknown, exp_alerts: []}
    promql_expr_test:
      - eval_time: 59m
        expr: count by (alertname, severity, instance) (ALERTS{alertstate="firing"})
        exp_samples: []
      - eval_time: 61m
        expr: count by (alertname, severity, instance) (ALERTS{alertstate="firing"})
        exp_samples:
          - {labels: '{alertname="GpuwardenLeftDetached", severity="warning", instance="a"}', value: 1}

  - name: GpuwardenRolloutStalled fires after 15m on standby
    interval: 1m
    input_series:
      - {series: 'gpuwarden_standby{instance="a"}', values: 1x20}
      - {series: 'gpuwarden_standby{instance="b"}', values: 1x2 stale}
    alert_rule_test:
      - {eval_time: 14m, alertname: GpuwardenRolloutStalled, exp_alerts: []}
    promql_expr_test:
      - eval_time: 16m
        expr: count by (alertname, severity, instance) (ALERTS{alertstate="firing"})
        exp_samples:
          - {labels: '{alertname="GpuwardenRolloutStalled", severity="warning", instance="a"}', value: 1}

  - name: GpuwardenBadConfig fires only while a reload failure exceeds 30m
    interval: 1m
    input_series:
      - {series: 'gpuwarden_config_last_reload_successful{instance="a"}', values: 0x35 1x5}
      - {series: 'gpuwarden_config_last_reload_successful{instance="rollout"}', values: 1x3 0x25 1x10}
    alert_rule_test:
      - {eval_time: 29m, alertname: GpuwardenBadConfig, exp_alerts: []}
      - {eval_time: 37m, alertname: GpuwardenBadConfig, exp_alerts: []}
    promql_expr_test:
      - eval_time: 31m
        expr: count by (alertname, severity, instance) (ALERTS{alertstate="firing"})
        exp_samples:
          - {labels: '{alertname="GpuwardenBadConfig", severity="warning", instance="a"}', value: 1}

  - name: GpuwardenNodeConditionStale fires only for an outage longer than 15m
    interval: 1m
    input_series:
      - {series: 'gpuwarden_node_condition_up{instance="a"}', values: 0x20}
      - {series: 'gpuwarden_node_condition_up{instance="upgrade"}', values: 1x5 0x10 1x5}
    alert_rule_test:
      - {eval_time: 14m, alertname: GpuwardenNodeConditionStale, exp_alerts: []}
    promql_expr_test:
      - eval_time: 16m
        expr: count by (alertname, severity, instance) (ALERTS{alertstate="firing"})
        exp_samples:
          - {labels: '{alertname="GpuwardenNodeConditionStale", severity="warning", instance="a"}', value: 1}

  - name: GpuwardenKubeletDown fires only for an outage longer than 15m
    interval: 1m
    input_series:
      - {series: 'gpuwarden_kubelet_up{instance="a"}', values: 0x20}
      - {series: 'gpuwarden_kubelet_up{instance="upgrade"}', values: 1x5 0x10 1x5}
    alert_rule_test:
      - {eval_time: 14m, alertname: GpuwardenKubeletDown, exp_alerts: []}
    promql_expr_test:
      - eval_time: 16m
        expr: count by (alertname, severity, instance) (ALERTS{alertstate="firing"})
        exp_samples:
          - {labels: '{alertname="GpuwardenKubeletDown", severity="warning", instance="a"}', value: 1}

  - name: GpuwardenPodWatchDown fires only for a lasting failure
    interval: 1m
    input_series:
      - {series: 'gpuwarden_pod_watch_up{instance="a"}', values: 0x20}
      - {series: 'gpuwarden_pod_watch_up{instance="b"}', values: 0x9 1x10}
    alert_rule_test:
      - {eval_time: 14m, alertname: GpuwardenPodWatchDown, exp_alerts: []}
    promql_expr_test:
      - eval_time: 16m
        expr: count by (alertname, severity, instance) (ALERTS{alertstate="firing"})
        exp_samples:
          - {labels: '{alertname="GpuwardenPodWatchDown", severity="warning", instance="a"}', value: 1}
