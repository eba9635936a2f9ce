{{/* What the pods have in common. */}}

{{- define "serviced-sched.image" -}}
image: "{{ .repository }}{{ with .tag }}:{{ . }}{{ end }}{{ with .digest }}@{{ . }}{{ end }}"
imagePullPolicy: {{ .pullPolicy }}
{{- end }}

{{/* Takes a `part`, with the `annotations` that the chart itself sets. */}}
{{- define "serviced-sched.podMetadata" -}}
labels:
  {{- merge (include "serviced-sched.selector" . | fromYaml) (.values.podLabels | default dict) | toYaml | nindent 2 }}
{{- with merge (dict) (.annotations | default dict) (.values.podAnnotations | default dict) }}
annotations:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{/* Takes a `part`, as _names.tpl defines it. */}}
{{- define "serviced-sched.pod" -}}
automountServiceAccountToken: false
# A Service named serviced-sched would set SERVICED_SCHED_* variables, which are settings.
enableServiceLinks: false
{{- with .root.Values.imagePullSecrets }}
imagePullSecrets:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- range $key := list "nodeSelector" "tolerations" "priorityClassName" }}
{{- with get $.values $key }}
{{ dict $key . | toYaml }}
{{- end }}
{{- end }}
{{- $selector := dict "matchLabels" (include "serviced-sched.selector" . | fromYaml) }}
{{- with .values.topologySpreadConstraints }}
topologySpreadConstraints:
  {{- range . }}
  {{- /* With no selector it would count no pods. */}}
  - {{ set (deepCopy .) "labelSelector" (.labelSelector | default $selector) | toJson }}
  {{- end }}
{{- end }}
{{- with .values.antiAffinity }}
{{- $term := dict "topologyKey" "kubernetes.io/hostname" "labelSelector" $selector }}
affinity:
  podAntiAffinity:
    {{- if eq . "hard" }}
    requiredDuringSchedulingIgnoredDuringExecution:
      - {{ toYaml $term | nindent 8 | trim }}
    {{- else }}
    preferredDuringSchedulingIgnoredDuringExecution:
      - weight: 100
        podAffinityTerm:
          {{- toYaml $term | nindent 10 }}
    {{- end }}
{{- end }}
{{- end }}

{{/* Takes the user's id. Meets the restricted Pod Security level. */}}
{{- define "serviced-sched.confined" -}}
securityContext:
  runAsNonRoot: true
  runAsUser: {{ . }}
  runAsGroup: {{ . }}
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* The settings of every container that runs the project's own image. */}}
{{- define "serviced-sched.container" -}}
{{ include "serviced-sched.image" (merge (dict) .Values.image (dict "tag" .Chart.AppVersion)) }}
{{ include "serviced-sched.confined" 10001 }}
terminationMessagePolicy: FallbackToLogsOnError
{{- end }}

{{/* The settings of such a container that is not an agent. */}}
{{- define "serviced-sched.helperContainer" -}}
{{ include "serviced-sched.container" . }}
resources:
  requests: {cpu: 50m, memory: 128Mi}
  limits: {memory: 1Gi}
{{- end }}

{{/* Takes a `part`, as _names.tpl defines it. */}}
{{- define "serviced-sched.disruptionBudget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "serviced-sched.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  # An unhealthy pod must not block a drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "serviced-sched.selector" . | nindent 6 }}
{{- end }}

{{/* Takes a `persistence`. The claim has no labels, since a claim template can never change. */}}
{{- define "serviced-sched.dataClaim" -}}
volumeClaimTemplates:
  - apiVersion: v1
    kind: PersistentVolumeClaim
    metadata:
      name: data
    spec:
      accessModes: [ReadWriteOnce]
      {{- with .storageClass }}
      storageClassName: {{ quote . }}
      {{- end }}
      resources:
        requests:
          storage: {{ .size }}
{{- end }}
