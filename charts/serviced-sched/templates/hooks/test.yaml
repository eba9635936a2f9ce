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
      {{- include "serviced-sched.hookContainer" . | nindent 6 }}
      args:
        - doctor
        {{- include "serviced-sched.hookAccess" . | nindent 8 }}
      volumeMounts:
        - {name: tokens, mountPath: /etc/serviced-sched/tokens, readOnly: true}
        {{- include "serviced-sched.securityMounts" (dict "root" . "name" "hook") | trim | nindent 8 }}
  volumes:
    {{- include "serviced-sched.tokenVolume" (dict "root" .) | nindent 4 }}
    {{- include "serviced-sched.securityVolumes" (dict "root" . "name" "hook") | trim | nindent 4 }}
