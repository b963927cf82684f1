# Two ranks in two pods. Where the chart does not inject the agent, the parts marked "orch" are all
# that a job needs for torch.profiler and step windows.
# Run: by `make test-k8s`.
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  selector:
    batch.kubernetes.io/job-name: train
    batch.kubernetes.io/job-completion-index: "0"
  ports:
    - name: rendezvous
      port: 29500
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 0
  activeDeadlineSeconds: 3600
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1234
        seccompProfile: {type: RuntimeDefault}
      # orch: copy the agent into a volume.
      volumes:
        - name: orch-agent
          emptyDir: {}
      initContainers:
        - name: orch-agent
          image: orch:0.2.0
          args: [copy-agent, /orch]
          volumeMounts:
            - {name: orch-agent, mountPath: /orch}
          # Equal requests and limits keep a Guaranteed or Burstable pod in its QoS class.
          resources:
            requests: {cpu: 500m, memory: 256Mi}
            limits: {cpu: 500m, memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
      containers:
        - name: train
          image: orch-example:0.2.0
          command:
            - torchrun
            - --nnodes=2
            - --node-rank=$(JOB_COMPLETION_INDEX)
            - --master-addr=$(TRAIN_SERVICE_HOST)
            - --master-port=29500
            - /app/train.py
          env:
            - {name: OMP_NUM_THREADS, value: "1"}
            # orch: name the job, and put the agent where torch finds it. This replaces the
            # image's PYTHONPATH, so it repeats the image's /app.
            - {name: ORCH_JOB, value: train}
            - {name: PYTHONPATH, value: "/app:/orch"}
          volumeMounts:
            - {name: orch-agent, mountPath: /orch, readOnly: true}
          resources:
            requests: {cpu: 100m, memory: 512Mi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
