# The SLA whose tuned configs are served, and the default class.
sla: chat

# A Secret that you make. Each of its entries becomes a variable of the gateways, for `env:NAME` below.
# Put HF_TOKEN there too if a vLLM checkpoint is gated: the gateways fetch its tokenizer.
keysSecret: headway-keys

# A ReadWriteMany claim whose root has, or will get, a model_repository folder. Without one, each replica
# exports the bundled models for itself when it starts, and serves them untuned.
modelsClaim: ""

imagePullSecrets: []

# OpenAI-compatible servers, such as vLLM, that you deploy yourself. Give a headless Service, whose name
# resolves to every replica: http://vllm:8000/v1. Put one that wants a key in gateway.settings.upstreams.
urls: []

triton:
  # Turn it off to serve only those.
  enabled: true
  image: headway-triton:gpu
  replicas: 1
  gpus: 1
  sharedMemory: 2Gi
  # More flags for `headway replica`, such as --model=large.
  args: []
  # Such as HF_TOKEN, as a container's `env`.
  env: []
  # For the gateways to see that a replica is leaving, and for its streams to end.
  drainSeconds: 40
  startupMinutes: 30
  # An upgrade stops a replica first, since the new one needs its GPU. With one to spare, swap these.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  resources:
    requests: {cpu: "2", memory: 4Gi}
  nodeSelector: {}
  tolerations: []
  # A Secret with tls.crt, tls.key and ca.crt, for the name RELEASE-triton.
  tlsSecret: ""

gateway:
  image: headway-gateway
  replicas: 2
  serviceType: ClusterIP
  resources:
    requests: {cpu: "1", memory: 512Mi}
  # A Secret with tls.crt and tls.key.
  tlsSecret: ""
  # A PersistentVolumeClaim that every gateway can write. The Batch API needs one.
  stateClaim: ""
  # The settings file. The gateways read it again when it changes.
  settings:
    admin_key: env:HEADWAY_ADMIN_KEY
    # The metrics name every tenant, and the service does not expose their own port.
    metrics_access: metrics_port
    tenants:
      first: {key: "env:HEADWAY_KEY"}

# Turn it off, and set gateway.settings.redis, to use a server of your own.
valkey:
  enabled: true
  image: valkey/valkey:8.1

networkPolicy:
  enabled: true

# It needs an adapter that serves headway_replicas_needed as an external metric.
autoscaling:
  enabled: false
  # The Deployment to scale, if not the chart's own Triton.
  deployment: ""
  minReplicas: 1
  maxReplicas: 8
  # The label under which your Prometheus keeps the gateway pods' app.kubernetes.io/instance.
  releaseLabel: app_kubernetes_io_instance
