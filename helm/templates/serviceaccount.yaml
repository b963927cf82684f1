{{- if not .Values.serviceAccount.existingName }}
# Only an identity towards the store: it has no role in the cluster.
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "orch.metadata" (list . "store") | nindent 2 }}
  annotations: {{ toJson .Values.serviceAccount.annotations }}
automountServiceAccountToken: false
{{- end }}
