# Two ranks under plain torchrun, at the `restricted` Pod Security level, with nothing of orch.
apiVersion: v1
kind: Pod
metadata:
  name: unprepared
spec:
  restartPolicy: Never
  terminationGracePeriodSeconds: 1
  containers:
    - name: train
      image: orch-example:0.2.0
      command: [torchrun, --nproc-per-node=2, --master-addr=127.0.0.1, /app/train.py]
      env:
        - {name: GLOO_SOCKET_IFNAME, value: lo}
      securityContext:
        runAsNonRoot: true
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
        seccompProfile: {type: RuntimeDefault}
