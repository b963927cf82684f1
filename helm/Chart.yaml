apiVersion: v2
name: orch
description: "Profiles running distributed PyTorch jobs: which rank is slow, why, and on which line."
type: application
version: 0.2.0
appVersion: 0.2.0
