# A pool for each kind of CPU, by the labels of Node Feature Discovery. Delete those that your
# cluster lacks, and give this file to helm with --values.
pools:
  general:
    scaleOn: [any]
  amx:
    scaleOn: [x86-64-v4-amx]
    nodeSelector: {feature.node.kubernetes.io/cpu-cpuid.AMXBF16: "true"}
  zen:
    scaleOn: [x86-64-v4-bf16, x86-64-v4, x86-64-v3]
    nodeSelector:
      feature.node.kubernetes.io/cpu-cpuid.AVX512BF16: "true"
      feature.node.kubernetes.io/cpu-model.vendor_id: AMD
  graviton:
    scaleOn: [graviton3, graviton2, aarch64]
    nodeSelector:
      kubernetes.io/arch: arm64
      feature.node.kubernetes.io/cpu-cpuid.I8MM: "true"
