{{- $part := dict "root" . "name" "scheduler" "values" .Values.scheduler }}
{{- $settings := include "serviced-sched.schedulerSettings" . }}
{{- $checksums := dict "checksum/config" (sha256sum $settings) }}
{{- if not .Values.auth.existingSecret.name }}
{{- $_ := set $checksums "checksum/tokens" (include "serviced-sched.tokens" . | sha256sum) }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "serviced-sched.metadata" $part | nindent 2 }}
data:
  agent.yaml: |
    {{- $settings | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "serviced-sched.metadata" $part | nindent 2 }}
spec:
  replicas: {{ .Values.scheduler.replicas }}
  strategy:
    type: RollingUpdate
    {{- if eq .Values.scheduler.antiAffinity "hard" }}
    # There may be no spare node for a surge.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
    {{- else }}
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
    {{- end }}
  selector:
    matchLabels:
      {{- include "serviced-sched.selector" $part | nindent 6 }}
  template:
    metadata:
      {{- include "serviced-sched.podMetadata" (merge (dict "annotations" $checksums) $part) | nindent 6 }}
    spec:
      {{- include "serviced-sched.pod" $part | nindent 6 }}
      securityContext:
        fsGroup: 10001
      containers:
        - name: scheduler
          {{- include "serviced-sched.container" . | nindent 10 }}
          args: [agent]
          env:
            {{- /* No certificate lists a pod's address, and any scheduler can answer for another. */}}
            {{- $advertise := and .Values.tls.secret (printf "%s:%v" (include "serviced-sched.apiHost" .) .Values.service.port) }}
            {{- include "serviced-sched.agentEnv" (dict "field" "metadata.name" "advertise" $advertise) | nindent 12 }}
            {{- with .Values.scheduler.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: http, containerPort: 4980}
          {{- include "serviced-sched.agentProbes" . | nindent 10 }}
          lifecycle:
            # The agent exits at once, before the Service would have stopped sending to it.
            preStop:
              exec:
                command: [/bin/sh, -c, sleep 3]
          resources:
            {{- .Values.scheduler.resources | default dict | toYaml | nindent 12 }}
          volumeMounts:
            {{- include "serviced-sched.agentMounts" $part | nindent 12 }}
            - {name: tokens, mountPath: /etc/serviced-sched/tokens, readOnly: true}
      volumes:
        {{- include "serviced-sched.agentVolumes" $part | nindent 8 }}
        {{- include "serviced-sched.tokenVolume" (dict "root" . "metrics" true) | nindent 8 }}
---
{{ include "serviced-sched.disruptionBudget" $part }}
