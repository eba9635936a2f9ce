{{- if not .Values.auth.existingSecret.name }}
{{- $existing := (lookup "v1" "Secret" .Release.Namespace (include "serviced-sched.keySecretName" .)).data | default dict }}
# The key is separate from the tokens, since workers need it, and deleting the tokens must not lose it.
apiVersion: v1
kind: Secret
metadata:
  {{- include "serviced-sched.metadata" (dict "root" . "name" "secret-key") | nindent 2 }}
  annotations:
    # The store outlives the release, and its secrets cannot be decrypted with any other key.
    helm.sh/resource-policy: keep
type: Opaque
data:
  secret-key: {{ get $existing "secret-key" | default (randAlphaNum 48 | b64enc) }}
{{- end }}
