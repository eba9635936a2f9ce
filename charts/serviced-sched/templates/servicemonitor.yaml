{{- if .Values.serviceMonitor.enabled }}
{{- $part := dict "root" . "name" "scheduler" }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "serviced-sched.fullname" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- merge (include "serviced-sched.labels" $part | fromYaml) (.Values.serviceMonitor.labels | default dict) | toYaml | nindent 4 }}
spec:
  # Each pod behind the Service is scraped, since only the leader has the cluster's metrics.
  selector:
    matchLabels:
      {{- include "serviced-sched.selector" $part | nindent 6 }}
  endpoints:
    - port: https
      path: /metrics
      interval: {{ .Values.serviceMonitor.interval }}
      scheme: https
      honorLabels: true  # Otherwise `service` would name the Kubernetes Service, and not the one measured.
      tlsConfig:
        serverName: {{ include "serviced-sched.apiHost" . }}
        ca:
          secret: {name: {{ include "serviced-sched.apiTlsSecret" . | quote }}, key: ca.crt}
      authorization:
        type: Bearer
        {{- $token := get (include "serviced-sched.credentials" . | fromYaml) "metrics-token" }}
        credentials: {name: {{ quote $token.secret }}, key: {{ quote $token.key }}}
{{- end }}
