{{- if .Values.podMonitor.enabled }}
{{- $this := list . "scheduler" }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "graphmill.metadata" $this | nindent 2 }}
    {{- with .Values.podMonitor.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  # The alert rules expect the job `graphmill`.
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      {{- include "graphmill.selector" $this | nindent 6 }}
  podMetricsEndpoints:
    - port: http
      path: /metrics
      interval: 15s
      authorization:
        credentials: {name: {{ include "graphmill.secret" . | quote }}, key: GRAPHMILL_TOKEN}
{{- end }}
