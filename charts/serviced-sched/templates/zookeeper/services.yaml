{{- if .Values.zookeeper.enabled }}
{{- $part := dict "root" . "name" "zookeeper" }}
apiVersion: v1
kind: Service
metadata:
  {{- include "serviced-sched.metadata" $part | nindent 2 }}
spec:
  clusterIP: None
  # Members must find each other in order to become ready.
  publishNotReadyAddresses: true
  selector:
    {{- include "serviced-sched.selector" $part | nindent 4 }}
  ports:
    - {name: client, port: 2181, targetPort: client}
    - {name: quorum, port: 2888, targetPort: quorum}
    - {name: election, port: 3888, targetPort: election}
{{- with $type := include "serviced-sched.outsideService" . }}
{{- $service := $.Values.workers.external.service }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "serviced-sched.metadata" (merge (dict "as" (printf "%s-outside" (include "serviced-sched.name" $part))) $part) | nindent 2 }}
  {{- with $service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ $type }}
  # Otherwise every caller would have a node's address, and pass the NetworkPolicy.
  externalTrafficPolicy: Local
  {{- if eq $type "LoadBalancer" }}
  loadBalancerSourceRanges:
    {{- range $.Values.workers.networks }}
    {{- /* Some providers refuse ranges of the other family. */}}
    {{- if eq (contains ":" .) (eq $.Values.ipFamily "IPv6") }}
    - {{ quote . }}
    {{- end }}
    {{- end }}
  {{- else }}
  # A node with no endpoint drops packets. If a member refuses instead, the worker tries the next at once.
  publishNotReadyAddresses: true
  {{- end }}
  selector:
    {{- include "serviced-sched.selector" $part | nindent 4 }}
  ports:
    - name: client
      port: 2181
      targetPort: client
      {{- with $service.nodePort }}
      nodePort: {{ . }}
      {{- end }}
{{- end }}
{{- end }}
