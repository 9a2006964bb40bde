# An Alertmanager configuration for gpuwarden's alerts, in which one incident on a node gives one page.
#
# To use it, write the URL of a webhook to each url_file below, or replace the receivers with your own, and run:
#
#   alertmanager --config.file=alertmanager.yaml
#
# To extend an existing configuration, copy the route for Gpu.*, its receivers and inhibit_rules.
#
# - Alerts are grouped by node, so an NVSwitch fault that fails eight GPUs is one notification.
# - Critical alerts go to `pager`, warnings to `tickets`, and info alerts to nobody.
# - A stalled job is one notification, however many nodes it spans.
# - If a GPU fails and its node is then powered off, GpuFailed pages, and inhibits GpuwardenDown until the node is back.
#   A node that goes down for another reason while one of its GPUs has failed therefore does not page again.
route:
  receiver: tickets
  routes:
    # Matches both Gpu* and Gpuwarden* alerts.
    - matchers: ['alertname=~"Gpu.*"']
      group_by: [instance]
      group_wait: 1m
      group_interval: 5m
      repeat_interval: 12h
      routes:
        - matchers: ['severity="critical"']
          receiver: pager
        - matchers: ['severity="info"']
          receiver: discard
        # A job can span nodes, so these alerts have no instance label.
        - matchers: ['alertname=~"GpuJobStalled|GpuAllocatedIdle"']
          group_by: [workload]

inhibit_rules:
  # A failed GPU can stop its driver or its node, and the node is often powered off for the repair.
  - source_matchers: ['alertname="GpuFailed"']
    target_matchers: ['alertname=~"GpuwardenDown|GpuwardenBackendDown"']
    equal: [instance]
  # With poll.exit_after_down, a service that cannot open the driver restarts repeatedly.
  - source_matchers: ['alertname="GpuwardenBackendDown"']
    target_matchers: ['alertname="GpuwardenDown"']
    equal: [instance]
  # The clock and speed warnings of a failed GPU are symptoms. Those of the node's other GPUs are not.
  - source_matchers: ['alertname="GpuFailed"']
    target_matchers: ['alertname=~"Gpu.*"', 'severity=~"warning|info"']
    equal: [instance, uuid]
  # Warnings that are computed over a time window outlast the node that they describe.
  - source_matchers: ['alertname="GpuwardenDown"']
    target_matchers: ['alertname=~"Gpu.*"', 'severity=~"warning|info"']
    equal: [instance]
  # Both alerts report the same slow GPU, and this one names its job.
  - source_matchers: ['alertname="GpuJobStraggler"']
    target_matchers: ['alertname="GpuStraggler"']
    equal: [instance, uuid]
  # The GPU that a stalled job waits for is often idle.
  - source_matchers: ['alertname="GpuJobStalled"']
    target_matchers: ['alertname=~"GpuAllocatedIdle|GpuJobStraggler"']
    equal: [workload]

receivers:
  - name: pager
    webhook_configs:
      - url_file: /etc/alertmanager/pager-url
        send_resolved: true
  - name: tickets
    webhook_configs:
      - url_file: /etc/alertmanager/tickets-url
        send_resolved: true
  - name: discard
