{{- $labels := include "headway.labels" (list .Release.Name "gateway") }}
{{- $gateway := .Values.gateway }}
{{- $settings := deepCopy $gateway.settings }}
{{- if .Values.valkey.enabled }}
{{- $_ := set $settings "redis" (printf "redis://%s-valkey:6379" .Release.Name) }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-gateway
  labels: {{- $labels | nindent 4 }}
data:
  gateway.json: {{ toJson $settings | quote }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-gateway
  labels: {{- $labels | nindent 4 }}
spec:
  type: {{ quote $gateway.serviceType }}
  selector: {{- $labels | nindent 4 }}
  ports:
    - {name: http, port: 8000}
    - {name: grpc, port: 8001}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-gateway
  labels: {{- $labels | nindent 4 }}
spec:
  replicas: {{ $gateway.replicas }}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8002"}
    spec:
      {{- include "headway.pod" . | nindent 6 }}
      # The pause below, the gateway's own drain of 30 s, and some to spare.
      terminationGracePeriodSeconds: 50
      containers:
        - name: gateway
          image: {{ quote $gateway.image }}
          {{- include "headway.container" . | nindent 10 }}
          args:
            - serve
            - {{ printf "--sla=%s" .Values.sla | quote }}
            - --host=0.0.0.0
            - --config=/etc/headway/gateway.json
            - --state=/state
            {{- range .Values.urls }}
            - {{ printf "--url=%s" . | quote }}
            {{- end }}
            {{- if include "headway.hasTriton" . }}
            - --triton={{ if .Values.triton.tlsSecret }}grpcs://{{ end }}{{ .Release.Name }}-triton:8001
            - --triton-metrics=http://{{ .Release.Name }}-triton:8002/metrics
            {{- if .Values.modelsClaim }}
            - --repository=/data/model_repository
            {{- end }}
            {{- else if not (or .Values.urls $settings.upstreams) }}
            {{- fail "without Triton, the gateways need urls or gateway.settings.upstreams" }}
            {{- end }}
            {{- if $gateway.tlsSecret }}
            - --tls-cert=/tls/tls.crt
            - --tls-key=/tls/tls.key
            {{- end }}
          envFrom:
            - secretRef: {name: {{ quote .Values.keysSecret }}}
          {{- if .Values.triton.tlsSecret }}
          env:
            - {name: HEADWAY_TRITON_CA, value: /triton-ca/ca.crt}
          {{- end }}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
            - {name: metrics, containerPort: 8002}
          resources: {{ toJson $gateway.resources }}
          {{- $scheme := ternary "HTTPS" "HTTP" (ne $gateway.tlsSecret "") }}
          startupProbe:
            httpGet: {path: /v2/health/live, port: http, scheme: {{ $scheme }}}
            periodSeconds: 2
            failureThreshold: 90
          # Not /v2/health/ready: without Triton, a gateway still has its cache and its fallbacks.
          readinessProbe:
            httpGet: {path: /v2/health/live, port: http, scheme: {{ $scheme }}}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /v2/health/live, port: http, scheme: {{ $scheme }}}
            timeoutSeconds: 5
            failureThreshold: 6
          # A draining gateway refuses new requests, so it first waits until none is sent to it.
          lifecycle:
            preStop:
              exec: {command: [sleep, "10"]}
          volumeMounts:
            - {name: state, mountPath: /state}
            - {name: settings, mountPath: /etc/headway, readOnly: true}
            # Where the replicas have it, since a config can name a checkpoint by its path.
            - {name: models, mountPath: /data}
            {{- if $gateway.tlsSecret }}
            - {name: tls, mountPath: /tls, readOnly: true}
            {{- end }}
            {{- if .Values.triton.tlsSecret }}
            - {name: triton-ca, mountPath: /triton-ca, readOnly: true}
            {{- end }}
      volumes:
        {{- if $gateway.stateClaim }}
        - {name: state, persistentVolumeClaim: {claimName: {{ $gateway.stateClaim | quote }}}}
        {{- else }}
        - {name: state, emptyDir: {}}
        {{- end }}
        - name: settings
          configMap: {name: {{ .Release.Name }}-gateway}
        {{- include "headway.models" . | nindent 8 }}
        {{- if $gateway.tlsSecret }}
        - name: tls
          secret: {secretName: {{ quote $gateway.tlsSecret }}}
        {{- end }}
        {{- if .Values.triton.tlsSecret }}
        - name: triton-ca
          secret:
            secretName: {{ quote .Values.triton.tlsSecret }}
            items: [{key: ca.crt, path: ca.crt}]
        {{- end }}
