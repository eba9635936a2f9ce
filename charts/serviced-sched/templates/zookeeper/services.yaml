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
{{- end }}
