{{- $component := list . "worker" -}}
{{- $worker := .Values.worker -}}
{{- $placement := pick $worker "nodeSelector" "tolerations" "affinity" -}}
{{- /* A folder for each release, since another's worker would upload to another store. */ -}}
{{- $spool := $worker.spool.hostPath | default (printf "/var/lib/orch/%s/%s" .Release.Namespace .Release.Name) -}}
{{- if $worker.tolerateAllTaints -}}
{{- $_ := set $placement "tolerations" (list (dict "operator" "Exists")) -}}
{{- end -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "orch.metadata" $component | nindent 2 }}
spec:
  # An old worker may not be able to join a new controller, so replace many at a time.
  updateStrategy:
    rollingUpdate: {maxUnavailable: 25%}
  selector:
    matchLabels:
      {{- include "orch.componentSelector" $component | nindent 6 }}
  template:
    metadata:
      labels: {{ include "orch.podLabels" $component }}
      annotations: {{ include "orch.tokenAnnotations" (list . "ray-token") }}
    spec:
      # To see other pods' processes.
      hostPID: true
      # To finish and upload the open recordings.
      terminationGracePeriodSeconds: 60
      serviceAccountName: {{ include "orch.serviceAccount" . }}
      {{- include "orch.pod" . | nindent 6 }}
      {{- include "orch.placement" $placement | nindent 6 }}
      {{- with $worker.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      {{- with $worker.priorityClassName | default .Values.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      securityContext: {{ toJson $worker.podSecurityContext }}
      containers:
        - name: worker
          {{- include "orch.image" . | nindent 10 }}
          args:
            - up
            - --foreground
            - --join={{ include "orch.host" (list . "controller") }}:6380
            - --node-name=$(NODE_NAME)
            - --node-ip=$(POD_IP)
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            - {name: ORCH_NAMESPACES, value: {{ join "," .Values.namespaces | quote }}}
            {{- if $worker.nvml }}
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
            {{- end }}
            {{- if $worker.driverHostPath }}
            - {name: LD_LIBRARY_PATH, value: /usr/local/nvidia/lib64}
            {{- end }}
            {{- include "orch.nodeEnv" . | nindent 12 }}
          # Ready once the controller has heard from this node's worker. Each probe starts Python
          # on a training node, so they are frequent only at the start.
          startupProbe:
            exec:
              command: [orch, ready]
            periodSeconds: 5
            timeoutSeconds: 20
            failureThreshold: 720
          readinessProbe:
            exec:
              command: [orch, ready]
            periodSeconds: 30
            timeoutSeconds: 20
            failureThreshold: 2
          resources: {{ toJson $worker.resources }}
          securityContext:
            # Kubernetes gives added capabilities to root only, and an agent admits only its own
            # user and root.
            runAsUser: 0
            runAsGroup: 0
            readOnlyRootFilesystem: true
            {{- if $worker.privileged }}
            privileged: true
            {{- else }}
            privileged: false
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
              # To read a rank's memory and environment, and to open its agent's socket.
              add: [SYS_PTRACE, DAC_OVERRIDE]
            {{- end }}
          volumeMounts:
            - {name: pod-logs, mountPath: /var/log/pods, readOnly: true}
            {{- if $worker.driverHostPath }}
            - {name: nvidia-driver, mountPath: /usr/local/nvidia, readOnly: true}
            {{- end }}
            {{- include "orch.nodeMounts" . | nindent 12 }}
            {{- if not $worker.spool.emptyDir }}
            - {name: spool, mountPath: /var/lib/orch/spool}
            {{- end }}
      volumes:
        - name: pod-logs
          hostPath: {path: {{ quote $worker.podLogsDir }}, type: Directory}
        {{- with $worker.driverHostPath }}
        # A node with no GPU has no such folder.
        - name: nvidia-driver
          hostPath: {path: {{ quote . }}, type: DirectoryOrCreate}
        {{- end }}
        - name: state
          emptyDir: {{ pick $worker.spool "sizeLimit" | toJson }}
        {{- if not $worker.spool.emptyDir }}
        - name: spool
          hostPath: {path: {{ print $spool "/spool" | clean | quote }}, type: DirectoryOrCreate}
        {{- end }}
        {{- include "orch.nodeVolumes" . | nindent 8 }}
