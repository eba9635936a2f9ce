{{- if not .Values.auth.existingSecret.name }}
{{- $existing := (lookup "v1" "Secret" .Release.Namespace (include "serviced-sched.passwordSecretName" .)).data | default dict }}
# This exists even while zookeeper.authentication is off, so that outside workers can get their password first.
apiVersion: v1
kind: Secret
metadata:
  {{- include "serviced-sched.metadata" (dict "root" . "name" "passwords") | nindent 2 }}
  annotations:
    # The store outlives the release, and accepts no other passwords.
    helm.sh/resource-policy: keep
type: Opaque
data:
  {{- range list "scheduler-password" "worker-password" }}
  {{ . }}: {{ get $existing . | default (randAlphaNum 48 | b64enc) }}
  {{- end }}
{{- end }}
