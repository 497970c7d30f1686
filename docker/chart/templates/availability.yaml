{{- range list (and (include "headway.hasTriton" .) "triton") "gateway" | compact }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $.Release.Name }}-{{ . }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "headway.labels" (list $.Release.Name .) | nindent 6 }}
{{- end }}
{{- if .Values.autoscaling.enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ .Release.Name }}-triton
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ .Values.autoscaling.deployment | default (printf "%s-triton" .Release.Name) | quote }}}
  minReplicas: {{ .Values.autoscaling.minReplicas }}
  maxReplicas: {{ .Values.autoscaling.maxReplicas }}
  metrics:
    # A target of 1 a pod makes the count of pods the metric's value.
    - type: External
      external:
        metric:
          name: headway_replicas_needed
          selector:
            matchLabels: {{ toJson (dict .Values.autoscaling.releaseLabel .Release.Name) }}
        target: {type: AverageValue, averageValue: "1"}
  behavior:
    scaleDown:
      stabilizationWindowSeconds: 600
      policies: [{type: Pods, value: 1, periodSeconds: 120}]
{{- end }}
