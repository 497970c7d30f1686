{{- if include "headway.hasTriton" . }}
{{- $labels := include "headway.labels" (list .Release.Name "triton") }}
{{- $triton := .Values.triton }}
# Headless, so that its name resolves to each ready replica, and the gateways choose among them.
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-triton
  labels: {{- $labels | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- $labels | nindent 4 }}
  ports:
    - {name: grpc, port: 8001}
    - {name: metrics, port: 8002}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-triton
  labels: {{- $labels | nindent 4 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ $triton.replicas }}
  {{- end }}
  strategy: {{ toJson $triton.strategy }}
  progressDeadlineSeconds: {{ mul 120 $triton.startupMinutes }}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
    spec:
      {{- include "headway.pod" . | nindent 6 }}
      terminationGracePeriodSeconds: {{ add $triton.drainSeconds 20 }}
      nodeSelector: {{ toJson $triton.nodeSelector }}
      tolerations: {{ toJson $triton.tolerations }}
      containers:
        - name: triton
          image: {{ quote $triton.image }}
          {{- include "headway.container" . | nindent 10 }}
          args:
            - replica
            - {{ printf "--sla=%s" .Values.sla | quote }}
            - --host=0.0.0.0
            - --ready-file=/tmp/ready
            - --load-timeout={{ $triton.startupMinutes }}m
            {{- if $triton.tlsSecret }}
            - --tls-cert=/tls/tls.crt
            - --tls-key=/tls/tls.key
            - --tls-name={{ .Release.Name }}-triton
            {{- end }}
            {{- range $triton.args }}
            - {{ quote . }}
            {{- end }}
          env: {{ ternary (append $triton.env (dict "name" "HEADWAY_TRITON_CA" "value" "/tls/ca.crt")) $triton.env (ne $triton.tlsSecret "") | toJson }}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
            - {name: metrics, containerPort: 8002}
          {{- $gpus := dict "limits" (dict "nvidia.com/gpu" $triton.gpus) }}
          resources: {{ ternary (merge $gpus $triton.resources) $triton.resources (gt (int $triton.gpus) 0) | toJson }}
          # Triton says that it is ready before any model has been loaded.
          startupProbe:
            exec: {command: [test, -f, /tmp/ready]}
            periodSeconds: 5
            failureThreshold: {{ mul 12 $triton.startupMinutes }}
          readinessProbe:
            httpGet: {path: /v2/health/live, port: http}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /v2/health/live, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop:
              exec: {command: [sleep, {{ quote $triton.drainSeconds }}]}
          volumeMounts:
            - {name: models, mountPath: /data}
            - {name: shared-memory, mountPath: /dev/shm}
            {{- if $triton.tlsSecret }}
            - {name: tls, mountPath: /tls, readOnly: true}
            {{- end }}
      volumes:
        {{- include "headway.models" . | nindent 8 }}
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: {{ quote $triton.sharedMemory }}}
        {{- if $triton.tlsSecret }}
        - name: tls
          secret: {secretName: {{ quote $triton.tlsSecret }}}
        {{- end }}
{{- end }}
