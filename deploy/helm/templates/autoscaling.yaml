{{- if .Values.autoscaling.enabled }}
{{- $values := .Values.autoscaling }}
{{- $name := include "graphmill.name" . }}
{{- $series := $values.series | default (printf "namespace=%q,pod=~\"%s-scheduler-.*\"" .Release.Namespace $name) }}
{{- $gpus := int .Values.worker.gpus }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "graphmill.metadata" (list . "worker") | nindent 2 }}
spec:
  scaleTargetRef:
    name: {{ $name }}-worker
  minReplicaCount: {{ $values.minReplicas }}
  maxReplicaCount: {{ $values.maxReplicas }}
  # KEDA's cooldown holds back only the last pod, and the window all the others.
  cooldownPeriod: {{ $values.cooldownSeconds }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown:
          stabilizationWindowSeconds: {{ $values.cooldownSeconds }}
  triggers:
    - type: prometheus
      metadata:
        serverAddress: {{ quote $values.prometheus }}
        # The devices that would clear the queue in a minute, and those that are busy.
        # A job's time counts only once it ends, so the last term keeps a pod while any job runs.
        query: >-
          sum(max by (device) (graphmill_waiting_device_seconds{device=~"any|{{ gt $gpus 0 | ternary "cuda" "cpu" }}",{{ $series }}})) / 60
          + max(rate(graphmill_device_seconds_total{ {{- $series -}} }[2m]))
          + 0.01 * (max(graphmill_jobs{state="running",{{ $series }}}) > bool 0)
        # Each device is kept about 80% busy.
        threshold: {{ mulf 0.8 (max 1 $gpus) | quote }}
        activationThreshold: "0"
        # A missing metric is an error, and not an empty queue.
        ignoreNullValues: "false"
{{- end }}
