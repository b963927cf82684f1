apiVersion: v1
kind: Pod
metadata:
  {{- include "orch.metadata" (list . "doctor") | nindent 2 }}
  annotations:
    helm.sh/hook: test
    # A failed one stays, for its log.
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  restartPolicy: Never
  {{- include "orch.pod" . | nindent 2 }}
  {{- include "orch.placement" .Values.controller | nindent 2 }}
  {{- include "orch.nonRootPod" . | nindent 2 }}
  containers:
    - name: doctor
      {{- include "orch.image" . | nindent 6 }}
      args: [doctor]
      env:
        - {name: ORCH_ADDRESS, value: "http://{{ include "orch.host" (list . "controller") }}:8790"}
        {{- include "orch.secretEnv" (list "ORCH_TOKEN" (include "orch.tokensSecret" .) "token") | nindent 8 }}
      resources:
        requests: {cpu: 50m, memory: 128Mi}
        limits: {cpu: "1", memory: 512Mi}
      {{- include "orch.confinedContainer" . | nindent 6 }}
