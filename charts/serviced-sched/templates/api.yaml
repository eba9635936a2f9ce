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
    - {name: http, port: {{ .Values.service.port }}, targetPort: http{{ if .Values.tls.secret }}, appProtocol: https{{ end }}}
{{- if .Values.ingress.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "serviced-sched.metadata" $part | nindent 2 }}
  {{- with .Values.ingress.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- with .Values.ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with .Values.ingress.tlsSecret }}
  tls:
    - hosts: [{{ quote $.Values.ingress.host }}]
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
                port: {name: http}
{{- end }}
