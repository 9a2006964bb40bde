apiVersion: v2
name: gpuwarden
description: A Prometheus exporter for GPUs that detects and corrects clock drift
type: application
version: 0.3.0
appVersion: "0.3.0"
keywords: [gpu, prometheus, exporter, nvidia, amd]
