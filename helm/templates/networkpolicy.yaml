{{- if .Values.networkPolicy.enabled -}}
# Ray picks its ports at random, in both directions.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "orch.metadata" (list . "internal") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "orch.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              {{- include "orch.selector" . | nindent 14 }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "orch.metadata" (list . "api") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "orch.componentSelector" (list . "controller") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - {port: 8790, protocol: TCP}
      {{- with .Values.networkPolicy.apiFrom }}
      from: {{ toJson . }}
      {{- end }}
{{- end }}
