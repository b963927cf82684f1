# A Guaranteed pod that meets the `restricted` Pod Security level, and has nothing of orch but the label.
apiVersion: v1
kind: Pod
metadata:
  name: labelled
  labels: {orch-profiler/agent: slowing}
spec:
  restartPolicy: Never
  terminationGracePeriodSeconds: 1
  volumes:
    - name: script
      configMap: {name: script}
  containers:
    - name: train
      image: orch-example:0.2.0
      command: [python, /script/slowing.py]
      env:
        - {name: OMP_NUM_THREADS, value: "1"}
      volumeMounts:
        - {name: script, mountPath: /script}
      resources:
        limits: {cpu: 400m, memory: 1Gi}
      securityContext:
        runAsNonRoot: true
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
        seccompProfile: {type: RuntimeDefault}
