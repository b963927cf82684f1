# Two ranks in two pods. The parts marked "orch" are all that a job needs for torch.profiler and
# step windows. Without them it still gets py-spy, NVML and system metrics.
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
          image: orch:0.1.0
          args: [copy-agent, /orch]
          volumeMounts:
            - {name: orch-agent, mountPath: /orch}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
      containers:
        - name: train
          image: orch-example:0.1.0
          command:
            - torchrun
            - --nnodes=2
            - --node-rank=$(JOB_COMPLETION_INDEX)
            - --master-addr=$(TRAIN_SERVICE_HOST)
            - --master-port=29500
            - /app/train.py
          env:
            - {name: OMP_NUM_THREADS, value: "1"}
            # orch: name the job, and put the agent where torch finds it.
            - {name: ORCH_JOB, value: train}
            - {name: PYTHONPATH, value: /orch}
          volumeMounts:
            - {name: orch-agent, mountPath: /orch, readOnly: true}
          resources:
            requests: {cpu: 100m, memory: 512Mi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
