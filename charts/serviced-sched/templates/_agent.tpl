{{/* What schedulers and workers have in common. */}}

{{- define "serviced-sched.commonSettings" -}}
session-timeout: {{ .Values.agent.sessionTimeoutSeconds }}
log-format: {{ .Values.agent.logFormat }}
log-level: {{ .Values.agent.logLevel }}
data-dir: /var/lib/serviced-sched
{{- end }}

{{- define "serviced-sched.everyAddress" -}}
{{ eq .Values.ipFamily "IPv6" | ternary "[::]" "0.0.0.0" }}
{{- end }}

{{- define "serviced-sched.listenEverywhere" -}}
listen: "{{ include "serviced-sched.everyAddress" . }}:4980"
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
  httpGet: {path: /healthz, port: https, scheme: HTTPS}
  periodSeconds: 2
  timeoutSeconds: 5
  # The first start waits for ZooKeeper, or for a scheduler.
  failureThreshold: 300
livenessProbe:
  httpGet: {path: /healthz, port: https, scheme: HTTPS}
  periodSeconds: 10
  timeoutSeconds: 5
  failureThreshold: 6
readinessProbe:
  httpGet: {path: /readyz, port: https, scheme: HTTPS}
  periodSeconds: 5
  timeoutSeconds: 5
  failureThreshold: 2
{{- end }}

{{/* Takes a `part`, as _names.tpl defines it. */}}
{{- define "serviced-sched.agentMounts" -}}
- {name: config, mountPath: /etc/serviced-sched/config, readOnly: true}
- {name: state, mountPath: /var/lib/serviced-sched}
- {name: tmp, mountPath: /tmp}
{{ include "serviced-sched.secretsMount" . }}
{{- end }}

{{/* Takes a `part`, as _names.tpl defines it. */}}
{{- define "serviced-sched.agentVolumes" -}}
- name: config
  configMap:
    name: {{ include "serviced-sched.name" . }}
- {name: state, emptyDir: {}}
- {name: tmp, emptyDir: {}}
{{ include "serviced-sched.secretsVolume" . }}
{{- end }}

{{- define "serviced-sched.schedulerSettings" -}}
role: scheduler
zookeeper: {{ include "serviced-sched.ensemble" . | quote }}
root: {{ .Values.agent.root | quote }}
{{- if .Values.zookeeper.insecure }}
insecure: true
{{- end }}
{{ include "serviced-sched.commonSettings" . }}
{{ include "serviced-sched.listenEverywhere" . }}
{{- range $file, $_ := include "serviced-sched.secretFiles" (dict "root" . "name" "scheduler") | fromYaml }}
{{ $file }}-file: /etc/serviced-sched/secrets/{{ $file }}
{{- end }}
{{- end }}
