# A Kubeflow PyTorchJob, which `orch profile --job train` finds. The chart needs inject.enabled.
# Not run.
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: train
spec:
  pytorchReplicaSpecs:
    Master: &replica
      replicas: 1
      restartPolicy: OnFailure
      template:
        metadata:
          labels:
            orch-profiler/agent: "true"
        spec:
          containers:
            - name: pytorch
              image: orch-example:0.2.0
              command: [torchrun, /app/train.py]
    Worker: *replica
