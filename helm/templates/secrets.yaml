{{- /* Takes (list $ COMPONENT KEYS). A key that the cluster has already keeps its value. */}}
{{- define "orch.randomSecret" }}
{{- $root := first . }}
{{- $name := printf "%s-%s" (include "orch.name" $root) (index . 1) }}
{{- $kept := (lookup "v1" "Secret" $root.Release.Namespace $name).data | default dict }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "orch.metadata" (initial .) | nindent 2 }}
data:
  {{- range last . }}
  {{ . }}: {{ get $kept . | default (randAlphaNum 40 | b64enc) | quote }}
  {{- end }}
{{- end }}

{{- if not .Values.tokens.existingSecret }}
{{- include "orch.randomSecret" (list . "tokens" (list "token" "ray-token")) }}
{{- end }}
{{- if not (or .Values.store.url .Values.store.existingSecret) }}
{{- include "orch.randomSecret" (list . "minio" (list "AWS_ACCESS_KEY_ID" "AWS_SECRET_ACCESS_KEY")) }}
{{- end }}
