{{- if not .Values.auth.existingSecret.name }}
{{- $held := (lookup "v1" "Secret" .Release.Namespace (include "serviced-sched.keySecretName" .)).data | default dict }}
# Apart from the tokens, since workers need it, and deleting those must not lose it.
apiVersion: v1
kind: Secret
metadata:
  {{- include "serviced-sched.metadata" (dict "root" . "name" "secret-key") | nindent 2 }}
  annotations:
    # The store outlives the release, and its secrets open with no other key.
    helm.sh/resource-policy: keep
type: Opaque
data:
  secret-key: {{ get $held "secret-key" | default (randAlphaNum 48 | b64enc) }}
{{- end }}
