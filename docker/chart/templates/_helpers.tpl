{{- define "headway.labels" -}}
app.kubernetes.io/name: headway
app.kubernetes.io/instance: {{ index . 0 | quote }}
app.kubernetes.io/component: {{ index . 1 }}
{{- end }}

{{- /* Values that were kept from an earlier release do not have the key. */}}
{{- define "headway.hasTriton" -}}
{{- if ne (toString .Values.triton.enabled) "false" }}true{{ end }}
{{- end }}

{{- define "headway.pod" -}}
automountServiceAccountToken: false
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 1000
  runAsGroup: 1000
  fsGroup: 1000
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
{{- end }}

{{- define "headway.container" -}}
imagePullPolicy: IfNotPresent
securityContext:
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
{{- end }}

{{- define "headway.models" -}}
- name: models
  {{- if .Values.modelsClaim }}
  persistentVolumeClaim: {claimName: {{ quote .Values.modelsClaim }}}
  {{- else }}
  emptyDir: {}
  {{- end }}
{{- end }}
