{{/* What the controller and the workers share, as nodes of one Ray cluster with one store. */}}

{{- define "orch.nodeEnv" -}}
- name: POD_IP
  valueFrom:
    fieldRef: {fieldPath: status.podIP}
- {name: ORCH_STATE_DIR, value: /var/lib/orch}
{{ include "orch.secretEnv" (list "ORCH_RAY_TOKEN" (include "orch.tokensSecret" .) "ray-token") }}
{{- with include "orch.storeSecret" . }}
{{ include "orch.secretEnv" (list "AWS_ACCESS_KEY_ID" . "AWS_ACCESS_KEY_ID") }}
{{ include "orch.secretEnv" (list "AWS_SECRET_ACCESS_KEY" . "AWS_SECRET_ACCESS_KEY") }}
- {name: AWS_EC2_METADATA_DISABLED, value: "true"}
{{- end }}
{{- if not .Values.store.url }}
{{- if .Values.store.endpoint }}
{{- fail "store.endpoint is set without store.url. Set store.url too, such as s3://BUCKET." }}
{{- end }}
- {name: AWS_ENDPOINT_URL, value: "http://{{ include "orch.host" (list . "minio") }}:9000"}
- {name: ORCH_PRIVATE_STORE, value: "true"}
{{- else if .Values.store.endpoint }}
- {name: AWS_ENDPOINT_URL, value: {{ quote .Values.store.endpoint }}}
{{- end }}
{{- with .Values.store.region }}
- {name: AWS_DEFAULT_REGION, value: {{ quote . }}}
{{- end }}
{{- range .Values.extraEnv }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{- define "orch.nodeMounts" -}}
- {name: state, mountPath: /var/lib/orch}
- {name: tmp, mountPath: /tmp}
- {name: shm, mountPath: /dev/shm}
{{- range .Values.extraVolumeMounts }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{- define "orch.nodeVolumes" -}}
- name: tmp
  emptyDir: {}
# Ray's object store needs 80 MB, and a container gets 64.
- name: shm
  emptyDir: {medium: Memory, sizeLimit: 256Mi}
{{- range .Values.extraVolumes }}
- {{ toJson . }}
{{- end }}
{{- end }}
