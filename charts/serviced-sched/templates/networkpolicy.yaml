{{- if .Values.networkPolicy.enabled }}
{{- $scheduler := dict "root" . "name" "scheduler" }}
{{- $zookeeper := dict "root" . "name" "zookeeper" }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "serviced-sched.metadata" $scheduler | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "serviced-sched.selector" $scheduler | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - {protocol: TCP, port: 4980}
      {{- with .Values.networkPolicy.apiFrom }}
      from:
        - podSelector:
            matchLabels:
              {{- include "serviced-sched.releaseLabels" $ | nindent 14 }}
        {{- toYaml . | nindent 8 }}
      {{- end }}
{{- if .Values.zookeeper.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "serviced-sched.metadata" $zookeeper | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "serviced-sched.selector" $zookeeper | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - {protocol: TCP, port: 2181}
      from:
        - podSelector:
            matchLabels:
              {{- include "serviced-sched.selector" $scheduler | nindent 14 }}
        {{- if eq .Values.workers.mode "dind" }}
        - podSelector:
            matchLabels:
              {{- include "serviced-sched.selector" (dict "root" . "name" "worker") | nindent 14 }}
        {{- else }}
        # Pods on the host's network, like outside hosts, are known only by address.
        {{- range .Values.workers.networks }}
        - ipBlock: {cidr: {{ quote . }}}
        {{- end }}
        {{- end }}
    - ports:
        - {protocol: TCP, port: 2888}
        - {protocol: TCP, port: 3888}
      from:
        - podSelector:
            matchLabels:
              {{- include "serviced-sched.selector" $zookeeper | nindent 14 }}
{{- end }}
{{- end }}
