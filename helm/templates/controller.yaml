{{- $component := list . "controller" -}}
{{- $scheme := include "orch.scheme" . -}}
{{- $tls := (.Values.tls).existingSecret -}}
apiVersion: v1
kind: Service
metadata:
  {{- include "orch.metadata" $component | nindent 2 }}
spec:
  {{- if .Values.ipv6 }}
  ipFamilies: [IPv6]
  {{- end }}
  selector:
    {{- include "orch.componentSelector" $component | nindent 4 }}
  ports:
    - {name: api, port: 8790, appProtocol: {{ $scheme }}}
    - {name: ray, port: 6380}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "orch.metadata" $component | nindent 2 }}
spec:
  # Two at once would be two Ray clusters behind one Service.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels:
      {{- include "orch.componentSelector" $component | nindent 6 }}
  template:
    metadata:
      labels: {{ include "orch.podLabels" $component }}
      annotations: {{ include "orch.tokenAnnotations" (list . "token" "ray-token") }}
    spec:
      serviceAccountName: {{ include "orch.serviceAccount" . }}
      {{- include "orch.pod" . | nindent 6 }}
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      {{- include "orch.placement" .Values.controller | nindent 6 }}
      {{- include "orch.nonRootPod" . | nindent 6 }}
      containers:
        - name: controller
          {{- include "orch.image" . | nindent 10 }}
          args:
            - up
            - --foreground
            - --no-worker
            - {{ if .Values.ipv6 }}"--host=::"{{ else }}--host=0.0.0.0{{ end }}
            - --node-ip=$(POD_IP)
            {{- if .Values.controller.anyProcess }}
            - --any-process
            {{- end }}
            {{- if .Values.controller.allowInject }}
            - --allow-inject
            {{- end }}
            {{- /* `helm upgrade --reuse-values` from an older release has none of these. */}}
            {{- if (.Values.watch).all }}
            - --watch
            {{- end }}
            {{- with (.Values.watch).webhookLink }}
            - {{ printf "--webhook-link=%s" . | quote }}
            {{- end }}
            {{- with (.Values.watch).captureBudget }}
            - --capture-budget={{ . }}
            {{- end }}
            {{- with (.Values.watch).coolDown }}
            - --cool-down={{ . }}
            {{- end }}
            {{- with .Values.retain }}
            - --retain={{ . }}
            {{- end }}
          env:
            - {name: ORCH_STORE, value: {{ include "orch.storeUrl" . | quote }}}
            {{- include "orch.secretEnv" (list "ORCH_TOKEN" (include "orch.tokensSecret" .) "token") | nindent 12 }}
            {{- with (.Values.watch).webhookSecret }}
            {{- include "orch.secretEnv" (list "ORCH_WEBHOOK" . "url") | nindent 12 }}
            {{- end }}
            {{- if .Values.tokens.scopedSecret }}
            - {name: ORCH_TOKENS_FILE, value: /etc/orch/tokens/tokens.toml}
            {{- end }}
            {{- if $tls }}
            - {name: ORCH_TLS_CERT, value: /etc/orch/tls/tls.crt}
            - {name: ORCH_TLS_KEY, value: /etc/orch/tls/tls.key}
            {{- end }}
            {{- include "orch.nodeEnv" . | nindent 12 }}
          ports:
            - {name: api, containerPort: 8790}
            - {name: ray, containerPort: 6380}
          startupProbe:
            httpGet: {path: /healthz, port: api, scheme: {{ upper $scheme }}}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /healthz, port: api, scheme: {{ upper $scheme }}}
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: api, scheme: {{ upper $scheme }}}
            periodSeconds: 5
            timeoutSeconds: 10
          resources: {{ toJson .Values.controller.resources }}
          {{- include "orch.confinedContainer" . | nindent 10 }}
          volumeMounts:
            {{- /* Whole folders: the kubelet does not update a file that is mounted by subPath. */}}
            {{- if .Values.tokens.scopedSecret }}
            - {name: scoped-tokens, mountPath: /etc/orch/tokens, readOnly: true}
            {{- end }}
            {{- if $tls }}
            - {name: api-tls, mountPath: /etc/orch/tls, readOnly: true}
            {{- end }}
            {{- include "orch.nodeMounts" . | nindent 12 }}
      volumes:
        - name: state
          emptyDir: {}
        {{- with .Values.tokens.scopedSecret }}
        - name: scoped-tokens
          secret:
            secretName: {{ quote . }}
            items: [{key: tokens.toml, path: tokens.toml}]
            defaultMode: 288  # 0440
        {{- end }}
        {{- with $tls }}
        - name: api-tls
          secret:
            secretName: {{ quote . }}
            defaultMode: 288  # 0440
        {{- end }}
        {{- include "orch.nodeVolumes" . | nindent 8 }}
