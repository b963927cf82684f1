# The namespaces whose pods may be profiled. "*" is every pod. A process outside any pod never is.
namespaces: [default]

image:
  # Build it from the Dockerfile and push it to your registry.
  repository: orch
  # Default: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

tokens:
  # A Secret with the keys `token` (the API's) and `ray-token`. By default the chart makes one and
  # keeps it across upgrades. Set this where Helm cannot read the cluster, as under Argo CD.
  existingSecret: ""
  # A Secret with the key `tokens.toml`: tokens that are bound to namespaces (docs/security.md).
  scopedSecret: ""

tls:
  # A kubernetes.io/tls Secret, with which the API serves HTTPS. `helm test` and the ServiceMonitor
  # need its `ca.crt` too, and the certificate must name the controller's Service in full.
  existingSecret: ""

# Gives the agent to new pods that have the label orch-profiler/agent, or whose namespace has it.
inject:
  # It needs MutatingAdmissionPolicy: Kubernetes 1.36, or 1.34 with that feature turned on.
  enabled: false
  # The namespaces that get a ConfigMap with the agent. They must exist. Default: `namespaces`.
  copyTo: []
  # The folders that hold the standard library of your images' Pythons, and their versions. Default:
  # [/usr/lib, /usr/lib64, /usr/local/lib, /opt/conda/lib, /home/ray/anaconda3/lib], "3.9" to "3.14".
  libFolders: []
  pythonVersions: []

store:
  # Such as s3://BUCKET/PREFIX. While it is empty, the chart runs a MinIO of its own.
  url: ""
  # For an S3 server other than AWS.
  endpoint: ""
  region: ""
  # A Secret with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. Without one, orch uses the identity
  # of the service account. The bundled MinIO takes these keys as its root user's.
  existingSecret: ""

serviceAccount:
  # An account that exists already. By default the chart makes one. It needs no role.
  existingName: ""
  # Such as eks.amazonaws.com/role-arn.
  annotations: {}

controller:
  # Allows `orch profile --pid` and `--match`, which reach any process in the namespaces above.
  anyProcess: false
  # Allows `orch profile --inject`, which loads the agent into running ranks. See docs/security.md.
  allowInject: false
  resources:
    requests: {cpu: 250m, memory: 1Gi}
    limits: {cpu: "4", memory: 4Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}

watch:
  # Watch every job that has the agent. Otherwise `orch watch --job NAME` chooses them.
  all: false
  # A Secret with the key `url`, to which incidents are posted.
  webhookSecret: ""
  # The live page's URL as people reach it, or "signed" for a link to the report that anyone can open.
  webhookLink: ""
  # What automatic captures may cost a watched job, and the least time between two. "0%" allows none.
  captureBudget: "1%"
  coolDown: 10m
# Such as 30d: older sessions, histories and incidents are deleted. While it is empty, nothing is.
retain: ""

# The first two need the Prometheus Operator's resources, and the third Grafana's sidecar. Each
# takes the labels by which your installation finds it.
monitoring:
  serviceMonitor: {enabled: false, interval: 30s, labels: {}}
  rules: {enabled: false, labels: {}}
  dashboard: {enabled: false, labels: {grafana_dashboard: "1"}}

worker:
  resources:
    requests: {cpu: 100m, memory: 512Mi}
    limits: {cpu: "4", memory: 4Gi}
  nodeSelector: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  # Run on every node that the selector allows, whatever its taints.
  tolerateAllTaints: false
  affinity: {}
  # Default: the priorityClassName below.
  priorityClassName: ""
  # Asks NVIDIA's container runtime for NVML on every GPU of the node, and reserves none.
  nvml: true
  # `nvidia`, where that runtime is not the nodes' default.
  runtimeClassName: ""
  # Where NVIDIA's runtime is not used, as on GKE, NVML needs both of these: the node's devices, and
  # its folder that holds the driver's lib64.
  privileged: false
  driverHostPath: ""
  # Add an AppArmor profile or SELinux options here if the defaults keep workers from your pods.
  podSecurityContext:
    seccompProfile: {type: RuntimeDefault}
  # The kubelet's podLogsDir. The names of its folders tell a worker each pod's namespace.
  podLogsDir: /var/log/pods
  # Recordings wait here until the store has them.
  spool:
    # A folder on the node, which outlives the worker's pod. Default: /var/lib/orch/NAMESPACE/RELEASE.
    hostPath: ""
    # Use the pod's own disk instead, up to sizeLimit. A replaced worker then loses what waits there.
    emptyDir: false
    sizeLimit: 20Gi

# Used while store.url is empty.
minio:
  image: quay.io/minio/minio:RELEASE.2025-09-07T16-13-09Z
  bucket: orch
  size: 50Gi
  # Default: the cluster's default class.
  storageClass: ""
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {cpu: "2", memory: 2Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}

networkPolicy:
  # Only the release's own pods may then reach Ray and MinIO.
  enabled: true
  # NetworkPolicy peers that may reach the API. Empty admits anyone; the token is still needed.
  apiFrom: []

# Publishes the API and the live page.
ingress:
  enabled: false
  host: ""
  className: ""
  # The certificate for `host`. Without TLS, tokens cross the network in the clear.
  tlsSecret: ""
  annotations: {}

# For a cluster whose pods have IPv6 as their first or only address.
ipv6: false
# Without cluster DNS, pods find Services by the variables that the kubelet sets.
clusterDns: true
# Names are given in full: a lookup of a shorter one can be passed on to outside resolvers.
clusterDomain: cluster.local

# For the controller, the workers and MinIO.
priorityClassName: ""
podLabels: {}
podAnnotations: {}
# For the controller and the workers: a proxy, say, or AWS_CA_BUNDLE and its file.
extraEnv: []
extraVolumes: []
extraVolumeMounts: []
