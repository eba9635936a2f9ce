apiVersion: v1
kind: Pod
metadata:
  {{- include "serviced-sched.metadata" (dict "root" . "name" "test") | nindent 2 }}
  annotations:
    helm.sh/hook: test
    # The pod is kept, or `helm test --logs` would find nothing to read.
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  {{- include "serviced-sched.hookPod" . | nindent 2 }}
  containers:
    - name: doctor
      {{- include "serviced-sched.helperContainer" . | nindent 6 }}
      args:
        - doctor
        {{- include "serviced-sched.apiAccess" . | nindent 8 }}
      volumeMounts:
        {{- include "serviced-sched.secretsMount" (dict "root" . "name" "hook") | nindent 8 }}
  volumes:
    {{- include "serviced-sched.secretsVolume" (dict "root" . "name" "hook") | nindent 4 }}
