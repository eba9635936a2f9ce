{{- if .Values.networkPolicy.enabled }}
{{- $scheduler := dict "root" . "name" "scheduler" }}
{{- $zookeeper := dict "root" . "name" "zookeeper" }}
{{- $worker := dict "root" . "name" "worker" }}
{{- $mode := .Values.workers.mode }}
{{- $networks := ne $mode "dind" | ternary .Values.workers.networks list }}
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
      {{- if or .Values.networkPolicy.apiFrom (and $networks (eq $mode "external")) }}
      from:
        - podSelector:
            matchLabels:
              {{- include "serviced-sched.releaseLabels" . | nindent 14 }}
        {{- .Values.networkPolicy.apiFrom | default (list (dict "namespaceSelector" dict)) | toYaml | nindent 8 }}
        {{- range $networks }}
        - ipBlock: {cidr: {{ quote . }}}
        {{- end }}
      {{- end }}
    {{- if ne $mode "external" }}
    # Workers' pods ask for their join tokens here.
    - ports:
        - {protocol: TCP, port: 4979}
      {{- if eq $mode "dind" }}
      from:
        - podSelector:
            matchLabels:
              {{- include "serviced-sched.selector" $worker | nindent 14 }}
      {{- else if $networks }}
      # Pods on the host's network are known only by address.
      from:
        {{- range $networks }}
        - ipBlock: {cidr: {{ quote . }}}
        {{- end }}
      {{- end }}
    {{- end }}
{{- if and (eq .Values.workers.mode "dind") (include "serviced-sched.hasNetwork" .) }}
{{- $port := int (include "serviced-sched.clusterNetwork" . | fromYaml).port }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "serviced-sched.metadata" $worker | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "serviced-sched.selector" $worker | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    # The tunnels.
    - ports:
        - {protocol: UDP, port: {{ $port }}}
        - {protocol: UDP, port: {{ add1 $port }}}
      from:
        - podSelector:
            matchLabels:
              {{- include "serviced-sched.selector" $worker | nindent 14 }}
    # The agent's API, and whatever services publish.
    - ports:
        - {protocol: TCP}
        - {protocol: UDP, port: 1, endPort: {{ sub $port 1 }}}
        - {protocol: UDP, port: {{ add $port 3 }}, endPort: 65535}
      {{- with .Values.networkPolicy.publishedFrom }}
      from:
        - podSelector:
            matchLabels:
              {{- include "serviced-sched.releaseLabels" $ | nindent 14 }}
        {{- toYaml . | nindent 8 }}
      {{- end }}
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
    - ports:
        - {protocol: TCP, port: 2888}
        - {protocol: TCP, port: 3888}
      from:
        - podSelector:
            matchLabels:
              {{- include "serviced-sched.selector" $zookeeper | nindent 14 }}
{{- end }}
{{- end }}
