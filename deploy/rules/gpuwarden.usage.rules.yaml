# Usage totals for billing. No alert or dashboard depends on them. See "Daily totals" in docs/alerts.md.
# increase() extrapolates past both ends of a workload's series, so these rules add up exact differences instead.
groups:
  - name: gpuwarden.usage
    interval: 1m
    rules:
      # The counters as this evaluation reads them. Each difference is taken between two of these samples, so a
      # missed evaluation or scrape loses nothing. Target labels are dropped, since they can change when the
      # exporter restarts. A uuid that is a PCI address is unique only with its instance.
      - record: workload:gpu_usage:total
        expr: |
          max by (counter, uuid, namespace, pod, container, job_id, user, account, partition) (label_replace(
            {__name__=~"gpu_workload_allocated_seconds_total|gpu_workload_busy_seconds_total|gpu_workload_energy_joules_total", uuid!~"pci-.*"},
            "counter", "$1", "__name__", ".*_(allocated|busy|energy)_.*"
          ))
          or
          max by (counter, instance, uuid, namespace, pod, container, job_id, user, account, partition) (label_replace(
            {__name__=~"gpu_workload_allocated_seconds_total|gpu_workload_busy_seconds_total|gpu_workload_energy_joules_total", uuid=~"pci-.*"},
            "counter", "$1", "__name__", ".*_(allocated|busy|energy)_.*"
          ))

      # The first operand is the difference from the previous sample. The second counts a reset or a new series from
      # zero. It skips a workload that is older than the 6h window, whose earlier usage may have been counted.
      - record: pod:gpu_usage:increase1m
        expr: |
          sum by (counter, namespace, pod, user, account, partition) (
            workload:gpu_usage:total - last_over_time(workload:gpu_usage:total[6h] offset 1s) >= 0
            or (workload:gpu_usage:total and ignoring (counter) workload:gpu_usage:total{counter="allocated"} <= 6 * 3600)
          )

      # Pod labels are joined while the pod's series exist, so the totals keep them after its deletion. topk selects
      # one label set, since a pod can have two during a restart of the exporter.
      - record: owner:gpu_hours:increase1m
        expr: |
          sum without (counter, pod, job, instance) (
            topk by (namespace, pod) (1, gpu_workload_labels_info)
            * on (namespace, pod) group_left () sum by (namespace, pod) (pod:gpu_usage:increase1m{counter="allocated"})
            or on (namespace, pod) pod:gpu_usage:increase1m{counter="allocated"}
          ) / 3600

      - record: owner:gpu_busy_hours:increase1m
        expr: |
          sum without (counter, pod, job, instance) (
            topk by (namespace, pod) (1, gpu_workload_labels_info)
            * on (namespace, pod) group_left () sum by (namespace, pod) (pod:gpu_usage:increase1m{counter="busy"})
            or on (namespace, pod) pod:gpu_usage:increase1m{counter="busy"}
          ) / 3600

      - record: owner:gpu_energy_kwh:increase1m
        expr: |
          sum without (counter, pod, job, instance) (
            topk by (namespace, pod) (1, gpu_workload_labels_info)
            * on (namespace, pod) group_left () sum by (namespace, pod) (pod:gpu_usage:increase1m{counter="energy"})
            or on (namespace, pod) pod:gpu_usage:increase1m{counter="energy"}
          ) / 3.6e6

      # The steps of a subquery are aligned to the Unix epoch, so [1d:1d] is evaluated at the last midnight in UTC.
      - record: owner:gpu_hours:previous_day
        expr: last_over_time(sum_over_time(owner:gpu_hours:increase1m[1d])[1d:1d])

      - record: owner:gpu_busy_hours:previous_day
        expr: last_over_time(sum_over_time(owner:gpu_busy_hours:increase1m[1d])[1d:1d])

      - record: owner:gpu_energy_kwh:previous_day
        expr: last_over_time(sum_over_time(owner:gpu_energy_kwh:increase1m[1d])[1d:1d])
