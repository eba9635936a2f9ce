{{- $name := include "serviced-sched.fullname" . }}
{{- $part := dict "root" . "name" "scheduler" "as" $name }}
apiVersion: v1
kind: Service
metadata:
  {{- include "serviced-sched.metadata" $part | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "serviced-sched.selector" $part | nindent 4 }}
  ports:
    - {name: https, port: {{ .Values.service.port }}, targetPort: https, appProtocol: https}
{{- with $type := include "serviced-sched.outsideService" . }}
{{- $service := $.Values.workers.external.service }}
---
# Outside hosts join through this. It passes TLS on, since schedulers check the hosts' certificates.
apiVersion: v1
kind: Service
metadata:
  {{- include "serviced-sched.metadata" (dict "root" $ "name" "outside") | nindent 2 }}
  {{- with $service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ $type }}
  # Local keeps callers' addresses for the NetworkPolicy, but only a scheduler's own node answers.
  externalTrafficPolicy: {{ if and $.Values.workers.networks $.Values.networkPolicy.enabled }}Local{{ else }}Cluster{{ end }}
  {{- if eq $type "LoadBalancer" }}
  loadBalancerSourceRanges:
    {{- range $.Values.workers.networks | default (list "10.0.0.0/8" "172.16.0.0/12" "192.168.0.0/16" "fc00::/7") }}
    {{- /* Some providers refuse ranges of the other family. */}}
    {{- if eq (contains ":" .) (eq $.Values.ipFamily "IPv6") }}
    - {{ quote . }}
    {{- end }}
    {{- end }}
  {{- end }}
  selector:
    {{- include "serviced-sched.selector" $part | nindent 4 }}
  ports:
    - name: tls
      port: 4980
      targetPort: https
      {{- with $service.nodePort }}
      nodePort: {{ . }}
      {{- end }}
{{- end }}
{{- if .Values.ingress.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "serviced-sched.metadata" $part | nindent 2 }}
  annotations:
    {{- $https := dict "nginx.ingress.kubernetes.io/backend-protocol" "HTTPS" }}
    {{- merge (dict) (.Values.ingress.annotations | default dict) $https | toYaml | nindent 4 }}
spec:
  {{- with .Values.ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  # With no Secret, the controller uses its default certificate.
  tls:
    - hosts: [{{ quote .Values.ingress.host }}]
      {{- with .Values.ingress.tlsSecret }}
      secretName: {{ quote . }}
      {{- end }}
  rules:
    - host: {{ quote .Values.ingress.host }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service:
                name: {{ $name }}
                port: {name: https}
{{- end }}
