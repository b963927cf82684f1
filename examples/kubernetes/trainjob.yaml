# A Kubeflow TrainJob, which `orch profile --job train` finds. The chart needs inject.enabled.
# Its pods come from the runtime's template, so label the namespace instead:
#   kubectl label namespace training orch-profiler/agent=true
# Not run.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: train
  namespace: training
spec:
  runtimeRef:
    name: torch-distributed
  trainer:
    image: orch-example:0.2.0
    numNodes: 2
    numProcPerNode: 1
    command: [torchrun, /app/train.py]
