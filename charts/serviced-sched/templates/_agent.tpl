{{/* What schedulers and workers have in common. */}}

{{- define "serviced-sched.commonSettings" -}}
zookeeper: {{ include "serviced-sched.ensemble" . | quote }}
root: {{ .Values.agent.root | quote }}
session-timeout: {{ .Values.agent.sessionTimeoutSeconds }}
log-format: {{ .Values.agent.logFormat }}
log-level: {{ .Values.agent.logLevel }}
data-dir: /var/lib/serviced-sched
{{- if include "serviced-sched.secretKeyKey" . }}
secret-key-file: /etc/serviced-sched/keys/secret-key
{{- end }}
{{- end }}

{{- define "serviced-sched.listenEverywhere" -}}
listen: "{{ eq .Values.ipFamily "IPv6" | ternary "[::]" "0.0.0.0" }}:4980"
{{- end }}

{{/* Takes the pod's `field` that names the agent, and what to `advertise` if not its address. */}}
{{- define "serviced-sched.agentEnv" -}}
- name: SERVICED_SCHED_CONFIG
  value: /etc/serviced-sched/config/agent.yaml
- name: SERVICED_SCHED_NAME
  valueFrom:
    fieldRef: {fieldPath: {{ .field }}}
- name: SERVICED_SCHED_ADVERTISE
  {{- with .advertise }}
  value: {{ quote . }}
  {{- else }}
  valueFrom:
    fieldRef: {fieldPath: status.podIP}
  {{- end }}
{{- end }}

{{/* /healthz ignores ZooKeeper, so a ZooKeeper outage restarts nothing. A standby counts as ready. */}}
{{- define "serviced-sched.agentProbes" -}}
startupProbe:
  httpGet: {path: /healthz, port: http, scheme: {{ include "serviced-sched.scheme" . | upper }}}
  periodSeconds: 2
  timeoutSeconds: 5
  failureThreshold: 60
livenessProbe:
  httpGet: {path: /healthz, port: http, scheme: {{ include "serviced-sched.scheme" . | upper }}}
  periodSeconds: 10
  timeoutSeconds: 5
  failureThreshold: 6
readinessProbe:
  httpGet: {path: /readyz, port: http, scheme: {{ include "serviced-sched.scheme" . | upper }}}
  periodSeconds: 5
  timeoutSeconds: 5
  failureThreshold: 2
{{- end }}

{{/* Takes a `part`, as _names.tpl defines it. */}}
{{- define "serviced-sched.agentMounts" -}}
- {name: config, mountPath: /etc/serviced-sched/config, readOnly: true}
- {name: state, mountPath: /var/lib/serviced-sched}
- {name: tmp, mountPath: /tmp}
{{- include "serviced-sched.securityMounts" . }}
{{- if include "serviced-sched.secretKeyKey" .root }}
- {name: secret-key, mountPath: /etc/serviced-sched/keys, readOnly: true}
{{- end }}
{{- end }}

{{/* Takes a `part`, as _names.tpl defines it. */}}
{{- define "serviced-sched.agentVolumes" -}}
- name: config
  configMap:
    name: {{ include "serviced-sched.name" . }}
- {name: state, emptyDir: {}}
- {name: tmp, emptyDir: {}}
{{- include "serviced-sched.securityVolumes" . }}
{{- with include "serviced-sched.secretKeyKey" .root }}
- name: secret-key
  secret:
    secretName: {{ include "serviced-sched.keySecretName" $.root | quote }}
    # A worker's pod has no fsGroup. Only the agent's container mounts this.
    defaultMode: 0444
    items:
      - {key: {{ quote . }}, path: secret-key}
{{- end }}
{{- end }}

{{- define "serviced-sched.schedulerSettings" -}}
role: scheduler
{{ include "serviced-sched.commonSettings" . }}
{{- include "serviced-sched.securitySettings" (dict "root" . "name" "scheduler") }}
{{ include "serviced-sched.listenEverywhere" . }}
token-file: /etc/serviced-sched/tokens/token
{{- if include "serviced-sched.metricsTokenKey" . }}
metrics-token-file: /etc/serviced-sched/tokens/metrics-token
{{- end }}
{{- end }}
