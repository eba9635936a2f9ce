{{- if .Values.zookeeper.enabled }}
{{- $values := .Values.zookeeper }}
{{- $part := dict "root" . "name" "zookeeper" "values" $values }}
{{- $files := include "serviced-sched.zookeeperFiles" . }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "serviced-sched.metadata" $part | nindent 2 }}
data:
  {{- $files | nindent 2 }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "serviced-sched.metadata" $part | nindent 2 }}
spec:
  replicas: {{ $values.replicas }}
  serviceName: {{ include "serviced-sched.name" $part }}
  # No member is ready until most have started. Updates still go one at a time.
  podManagementPolicy: Parallel
  minReadySeconds: 10
  selector:
    matchLabels:
      {{- include "serviced-sched.selector" $part | nindent 6 }}
  template:
    metadata:
      {{- include "serviced-sched.podMetadata" (merge (dict "annotations" (dict "checksum/config" (sha256sum $files))) $part) | nindent 6 }}
    spec:
      {{- include "serviced-sched.pod" $part | nindent 6 }}
      securityContext:
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
      containers:
        - name: zookeeper
          {{- include "serviced-sched.image" $values.image | nindent 10 }}
          {{- include "serviced-sched.confined" 1000 | nindent 10 }}
          # The image's entrypoint would write its own settings to the read-only root.
          command: [bash, /config/start.sh]
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            - {name: JMXDISABLE, value: "true"}
            # A restarted peer has a new address, which Java would not look up for 30 s.
            - name: SERVER_JVMFLAGS
              value: -Xmx{{ $values.heapMegabytes }}m -Dsun.net.inetaddr.ttl=2
          ports:
            - {name: client, containerPort: 2181}
            - {name: quorum, containerPort: 2888}
            - {name: election, containerPort: 3888}
          # ruok is answered without a quorum, and srvr gives a mode only within one.
          startupProbe:
            exec:
              command: [bash, /config/probe.sh, ruok, imok]
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 60
          livenessProbe:
            exec:
              command: [bash, /config/probe.sh, ruok, imok]
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            exec:
              command: [bash, /config/probe.sh, srvr, "Mode:"]
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          resources:
            {{- $values.resources | default dict | toYaml | nindent 12 }}
          volumeMounts:
            - {name: config, mountPath: /config, readOnly: true}
            - {name: data, mountPath: /data}
            - {name: logs, mountPath: /logs}
            - {name: tmp, mountPath: /tmp}
            - {name: tls, mountPath: /tls, readOnly: true}
      volumes:
        - name: tls
          secret:
            secretName: {{ include "serviced-sched.zookeeperTlsSecret" . | quote }}
            defaultMode: 0440
            items:
              {{- range list "ca.crt" "tls.crt" "tls.key" }}
              - {key: {{ . }}, path: {{ . }}}
              {{- end }}
        - name: config
          configMap:
            name: {{ include "serviced-sched.name" $part }}
        - {name: logs, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
  {{- if $values.persistence.enabled }}
  {{- include "serviced-sched.dataClaim" $values.persistence | nindent 2 }}
  {{- else }}
        - {name: data, emptyDir: {}}
  {{- end }}
---
{{ include "serviced-sched.disruptionBudget" $part }}
{{- end }}
