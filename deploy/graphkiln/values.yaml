# docs/kubernetes.md explains these.

# Built from the checkout's Dockerfile. Give a tag that never moves: a job goes only to workers
# with its submitter's compiler.
image: ""
imagePullSecrets: []

# A Secret that becomes the environment. It needs GRAPHKILN_BROKER and GRAPHKILN_TOKEN, and may
# hold GRAPHKILN_BROKER_PASSWORD, HF_TOKEN and the AWS_* variables.
secret: graphkiln
serviceAccountName: default

# One of the two.
store:
  url: ""    # Such as s3://bucket/prefix.
  claim: ""  # A PersistentVolumeClaim with ReadWriteMany.

# What a pool has unless it says otherwise.
worker:
  slots: 4  # Each gets one core.
  memory: 8Gi
  minReplicas: 1
  maxReplicas: 10
  drainSeconds: 3600  # A stage's usual time limit. After that, its job starts again elsewhere.
  scaleOn: [all]  # Or values of the label `target` of graphkiln_backlog.
  nodeSelector: {}
  tolerations: []

pools:
  general: {}

# Needs KEDA. Without it, each pool has its minReplicas.
autoscaling: true

scheduler:
  replicas: 1
  modelsClaim: ""  # A PersistentVolumeClaim of manifests and models, to mount at /work.
