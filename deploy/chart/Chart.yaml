apiVersion: v2
name: leasegate
description: Keeps each node's Lease fresh and its watches alive while API servers fail or are replaced
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.29.0-0"
