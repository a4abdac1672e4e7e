apiVersion: v2
name: graphmill
description: A durable job queue for PyTorch graphs
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.25.0-0"
