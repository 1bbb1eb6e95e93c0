apiVersion: v2
name: graphkiln
description: A GraphKiln farm, with pools of workers by kind of CPU
version: 1.0.0
kubeVersion: ">=1.27.0-0"
