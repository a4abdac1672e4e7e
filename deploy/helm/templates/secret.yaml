{{- with .Values.secret.values }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "graphmill.secret" $ }}
  namespace: {{ $.Release.Namespace | quote }}
data:
  {{- range $key, $value := . }}
  {{ quote $key }}: {{ b64enc $value | quote }}
  {{- end }}
{{- end }}
