# docs/deployment.md explains the chart. A value that is not listed here is refused.

image:
  # Required. Build it from the Dockerfile, and push it to a registry of yours.
  repository: ""
  # By default, the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Give `name` or `values`. Schedulers get every key as a variable, and workers only their token.
#   GRAPHMILL_TOKEN          the operator's token
#   GRAPHMILL_WORKER_TOKEN   the workers' token
#   GRAPHMILL_DATABASE       a PostgreSQL URL
#   REDIS_PASSWORD           letters and digits; or GRAPHMILL_BROKER, if redis.enabled is false
#   AWS_ACCESS_KEY_ID, ...   whatever else the schedulers need
secret:
  # A Secret that exists, in the release's namespace.
  name: ""
  # The keys of one for the chart to make. Helm keeps a copy of them with the release.
  values: {}

# Give `url` or `claim`.
blobs:
  # s3://BUCKET/PREFIX
  url: ""
  # A PersistentVolumeClaim that exists. Several schedulers need it to be ReadWriteMany.
  claim: ""

scheduler:
  # Without schedulers, the release only adds workers to the fleet at worker.url.
  enabled: true
  replicas: 2
  # Recreate is safe for every upgrade. RollingUpdate leaves no gap, but only suits one that keeps the schema.
  strategy: Recreate
  service:
    type: ClusterIP
    annotations: {}
  # Further settings, as in GRAPHMILL_LOG_LEVEL: debug.
  env: {}
  resources:
    requests: {cpu: "1", memory: 1Gi}
  # One that exists, as for a role that reaches the bucket.
  serviceAccountName: ""
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  volumes: []
  volumeMounts: []

worker:
  # Only if scheduler.enabled is false.
  url: ""
  # Unless autoscaling is enabled.
  replicas: 1
  # For each pod, with a worker on each. With 0, a pod has one worker on its CPUs.
  gpus: 1
  gpuResource: nvidia.com/gpu
  runtimeClassName: ""
  # The longest that a drain may take. A pod is given 15 s more before it is killed.
  drainSeconds: 60
  # On the node's disk, for each pod.
  cacheSize: 50GiB
  env: {}
  resources:
    requests: {cpu: "4", memory: 16Gi}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  volumes: []
  volumeMounts: []

# A broker of the release's own. It keeps nothing, so it needs no volume.
redis:
  enabled: true
  image: redis:7
  resources:
    requests: {cpu: 100m, memory: 256Mi}
  nodeSelector: {}
  tolerations: []

# Has the Prometheus Operator scrape each scheduler.
podMonitor:
  enabled: false
  # Those by which your Prometheus selects its monitors.
  labels: {}

# Has KEDA scale the workers by the work that waits.
autoscaling:
  enabled: false
  # Required, as in http://prometheus.monitoring:9090.
  prometheus: ""
  # The labels of the schedulers' series. By default, this release's namespace and pods.
  series: ""
  minReplicas: 0
  maxReplicas: 16
  # How long a pod must be spare before it goes. Keep it above your longest job.
  cooldownSeconds: 600
