{{- /* What the schema cannot say, or could not say clearly. This renders nothing. */}}
{{- with .Values }}

{{- if not .image.repository }}
  {{- fail "set image.repository to an image that was built from Graphmill's Dockerfile" }}
{{- end }}
{{- if gt (len (include "graphmill.name" $)) 40 }}
  {{- fail "the release's name is too long for its pods' names; keep it to 30 characters" }}
{{- end }}
{{- if eq (empty .secret.name) (empty .secret.values) }}
  {{- fail "set either secret.name or secret.values" }}
{{- end }}

{{- $keys := list "GRAPHMILL_WORKER_TOKEN" }}
{{- if .scheduler.enabled }}
  {{- $keys = concat $keys (list "GRAPHMILL_TOKEN" "GRAPHMILL_DATABASE" (ternary "REDIS_PASSWORD" "GRAPHMILL_BROKER" .redis.enabled)) }}
  {{- if eq (empty .blobs.url) (empty .blobs.claim) }}
    {{- fail "set either blobs.url or blobs.claim" }}
  {{- end }}
  {{- if .worker.url }}
    {{- fail "worker.url names another fleet, so set scheduler.enabled to false" }}
  {{- end }}
{{- else if not .worker.url }}
  {{- fail "scheduler.enabled is false, so set worker.url" }}
{{- else if .podMonitor.enabled }}
  {{- fail "scheduler.enabled is false, so podMonitor would have nothing to scrape" }}
{{- else if and .autoscaling.enabled (not .autoscaling.series) }}
  {{- fail "scheduler.enabled is false, so set autoscaling.series to the labels of the fleet's metrics" }}
{{- end }}

{{- with .secret.values }}
  {{- range $key := $keys }}
    {{- if not (get $.Values.secret.values $key) }}
      {{- fail (printf "secret.values lacks %s" $key) }}
    {{- end }}
  {{- end }}
  {{- if eq (get . "GRAPHMILL_TOKEN") (get . "GRAPHMILL_WORKER_TOKEN") }}
    {{- fail "GRAPHMILL_WORKER_TOKEN must differ from GRAPHMILL_TOKEN, or every worker would be an operator" }}
  {{- end }}
  {{- if not (regexMatch "^[A-Za-z0-9]*$" (get . "REDIS_PASSWORD")) }}
    {{- fail "REDIS_PASSWORD becomes part of a URL, so keep to letters and digits" }}
  {{- end }}
  {{- if and $.Values.scheduler.enabled $.Values.redis.enabled (get . "GRAPHMILL_BROKER") }}
    {{- fail "secret.values has GRAPHMILL_BROKER, so set redis.enabled to false" }}
  {{- end }}
{{- end }}

{{- $owned := dict
  "scheduler" (list "TOKEN" "WORKER_TOKEN" "DATABASE" "BROKER" "BLOBS" "HOST" "PORT" "TLS_CERT" "TLS_KEY")
  "worker" (list "TOKEN" "URL" "DEVICES" "DRAIN_SECONDS" "CACHE" "CACHE_SIZE" "PROBES") }}
{{- range $component, $names := $owned }}
  {{- range $names }}
    {{- if hasKey (get $.Values $component).env (print "GRAPHMILL_" .) }}
      {{- fail (printf "%s.env cannot set GRAPHMILL_%s, which the chart decides; see values.yaml" $component .) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- range .worker.resources }}
  {{- if hasKey . $.Values.worker.gpuResource }}
    {{- fail "ask for GPUs with worker.gpus, and not in worker.resources" }}
  {{- end }}
{{- end }}

{{- if .autoscaling.enabled }}
  {{- if not .autoscaling.prometheus }}
    {{- fail "autoscaling is enabled, so set autoscaling.prometheus" }}
  {{- else if gt (int .autoscaling.minReplicas) (int .autoscaling.maxReplicas) }}
    {{- fail "autoscaling.minReplicas is above autoscaling.maxReplicas" }}
  {{- end }}
{{- end }}

{{- end }}
