apiVersion: v1
kind: Pod
metadata:
  {{- include "serviced-sched.metadata" (dict "root" . "name" "test") | nindent 2 }}
  annotations:
    helm.sh/hook: test
    # It stays, or `helm test --logs` would find nothing to read.
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  {{- include "serviced-sched.hookPod" . | nindent 2 }}
  containers:
    - name: doctor
      {{- include "serviced-sched.hookContainer" . | nindent 6 }}
      args:
        - doctor
        - --server={{ include "serviced-sched.apiUrl" . }}
        - --token-file=/etc/serviced-sched/tokens/token
      volumeMounts:
        - {name: tokens, mountPath: /etc/serviced-sched/tokens, readOnly: true}
  volumes:
    {{- include "serviced-sched.tokenVolume" (dict "root" .) | nindent 4 }}
