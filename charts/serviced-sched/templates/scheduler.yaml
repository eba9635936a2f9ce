{{- $part := dict "root" . "name" "scheduler" "values" .Values.scheduler }}
{{- $name := include "serviced-sched.name" $part }}
{{- $settings := include "serviced-sched.schedulerSettings" . }}
{{- $admits := ne .Values.workers.mode "external" }}
{{- $admission := dict "root" . "name" "admission" }}
{{- $findsAddress := include "serviced-sched.findsAddress" . }}
{{- $outside := printf "%s-outside" (include "serviced-sched.fullname" .) }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "serviced-sched.metadata" $part | nindent 2 }}
data:
  agent.yaml: |
    {{- $settings | nindent 4 }}
---
# This gives each scheduler's pod a name. The label keeps the ServiceMonitor from scraping it too.
apiVersion: v1
kind: Service
metadata:
  {{- include "serviced-sched.metadata" (dict "root" . "name" "scheduler-pods" "as" $name) | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "serviced-sched.selector" $part | nindent 4 }}
  ports:
    - {name: https, port: 4980, targetPort: https}
---
# This is a StatefulSet, so that a new pod replaces the identity of the old one and none pile up.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "serviced-sched.metadata" $part | nindent 2 }}
spec:
  replicas: {{ .Values.scheduler.replicas }}
  serviceName: {{ $name }}
  podManagementPolicy: Parallel
  # This gives workers time to learn a new pod's address before the next pod stops.
  minReadySeconds: 10
  selector:
    matchLabels:
      {{- include "serviced-sched.selector" $part | nindent 6 }}
  template:
    metadata:
      {{- $annotations := dict "checksum/config" (sha256sum $settings) "kubectl.kubernetes.io/default-container" "scheduler" }}
      {{- include "serviced-sched.podMetadata" (merge (dict "annotations" $annotations) $part) | nindent 6 }}
    spec:
      {{- include "serviced-sched.pod" $part | nindent 6 }}
      securityContext:
        fsGroup: 10001
      {{- if $findsAddress }}
      serviceAccountName: {{ $name }}
      initContainers:
        - name: address
          {{- include "serviced-sched.helperContainer" . | nindent 10 }}
          args:
            - kubernetes
            - address
            - --namespace={{ .Release.Namespace }}
            - --service={{ $outside }}
            - --node=$(NODE_ADDRESS)
            - /tmp/outside-address
          env:
            - name: NODE_ADDRESS
              valueFrom:
                fieldRef: {fieldPath: status.hostIP}
            # A change of these must restart the pod, so that it looks again.
            - {name: SERVICE, value: "{{ .Values.workers.external.service.type }}:{{ .Values.workers.external.service.nodePort }}"}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            {{- include "serviced-sched.accountMount" . | nindent 12 }}
      {{- else if $admits }}
      initContainers:
        # A sidecar, which gives each worker's pod a join token for that pod's own name.
        - name: admission
          restartPolicy: Always
          {{- include "serviced-sched.helperContainer" . | nindent 10 }}
          args:
            - kubernetes
            - admit
            - --listen={{ include "serviced-sched.everyAddress" . }}:4979
            - --account=system:serviceaccount:{{ .Release.Namespace }}:{{ include "serviced-sched.fullname" . }}-worker
            - --named-for={{ eq .Values.workers.mode "dind" | ternary "pod" "node" }}
            - --pool={{ .Values.workers.pool }}
            - --tls-cert-file=/etc/serviced-sched/secrets/tls-cert
            - --tls-key-file=/etc/serviced-sched/secrets/tls-key
            {{- include "serviced-sched.apiAccess" . | nindent 12 }}
          ports:
            - {name: admission, containerPort: 4979}
          volumeMounts:
            {{- include "serviced-sched.secretsMount" $admission | nindent 12 }}
            {{- include "serviced-sched.accountMount" . | nindent 12 }}
      {{- end }}
      containers:
        - name: scheduler
          {{- include "serviced-sched.container" . | nindent 10 }}
          args: [kubernetes, bootstrap{{ if $findsAddress }}, --address-file=/tmp/outside-address{{ end }}]
          env:
            {{- $own := printf "$(SERVICED_SCHED_NAME).%s.%s.svc.%s" $name .Release.Namespace .Values.clusterDomain }}
            {{- include "serviced-sched.agentEnv" (dict "field" "metadata.name" "advertise" $own) | nindent 12 }}
            {{- if not $findsAddress }}
            {{- $inside := printf "%s:%v" (include "serviced-sched.apiHost" .) .Values.service.port }}
            - {name: SERVICED_SCHED_PUBLIC_ADDRESS, value: {{ .Values.workers.external.addresses | default (list $inside) | join "," | quote }}}
            {{- end }}
            {{- with .Values.scheduler.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: https, containerPort: 4980}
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
            - {name: data, mountPath: /var/lib/serviced-sched/blobs}
      volumes:
        {{- include "serviced-sched.agentVolumes" $part | nindent 8 }}
        {{- if $findsAddress }}
        {{- include "serviced-sched.accountVolume" true | nindent 8 }}
        {{- else if $admits }}
        {{- include "serviced-sched.accountVolume" false | nindent 8 }}
        {{- include "serviced-sched.secretsVolume" $admission | nindent 8 }}
        {{- end }}
  {{- /* After `--reuse-values` from an older chart there is no such value. */}}
  {{- $persistence := .Values.scheduler.persistence | default (dict "enabled" true "size" "20Gi") }}
  {{- if $persistence.enabled }}
  {{- include "serviced-sched.dataClaim" $persistence | nindent 2 }}
  {{- else }}
        - {name: data, emptyDir: {}}
  {{- end }}
---
{{ include "serviced-sched.disruptionBudget" $part }}
{{- if $findsAddress }}
{{- $rule := dict "apiGroups" (list "") "resources" (list "services") "resourceNames" (list $outside) "verbs" (list "get") }}
{{- include "serviced-sched.account" (dict "root" . "name" "scheduler" "rules" (list $rule)) }}
{{- end }}
