# For nodes that have only AMD GPUs.
nvidia:
  enabled: false
amd:
  enabled: true
# KFD hides a GPU from a container that has no permission to open its device. values.yaml lists the
# metrics that are unavailable without privileged.
privileged: true
