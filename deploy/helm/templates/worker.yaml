{{- $this := list . "worker" }}
{{- $values := .Values.worker }}
{{- $devices := list }}
{{- range until (int $values.gpus) }}
  {{- $devices = append $devices (printf "cuda:%d" .) }}
{{- end }}
{{- $resources := deepCopy $values.resources }}
{{- $cpu := dig "limits" "cpu" (dig "requests" "cpu" 0 $resources) $resources | toString }}
{{- $cores := divf (trimSuffix "m" $cpu) (hasSuffix "m" $cpu | ternary 1000 1) }}
{{- $tolerations := $values.tolerations }}
{{- if $devices }}
  {{- $resources = merge $resources (dict "limits" (dict $values.gpuResource (len $devices))) }}
  {{- $tolerations = append $tolerations (dict "key" $values.gpuResource "operator" "Exists" "effect" "NoSchedule") }}
{{- else if dig "requests" "memory" "" $resources }}
  {{- /* A CPU worker's budget is half of its limit, or without one, of the node. */}}
  {{- $resources = merge $resources (dict "limits" (dict "memory" $resources.requests.memory)) }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "graphmill.metadata" $this | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ $values.replicas }}
  {{- end }}
  # A new pod may need the old one's GPU, so the old one goes first.
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels:
      {{- include "graphmill.selector" $this | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "graphmill.selector" $this | nindent 8 }}
      annotations:
        # A changed token replaces the pods.
        checksum/secret: {{ get .Values.secret.values "GRAPHMILL_WORKER_TOKEN" | sha256sum | quote }}
        {{- with $values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      {{- include "graphmill.pod" $this | nindent 6 }}
      tolerations: {{ toJson $tolerations }}
      # SIGTERM starts the drain.
      terminationGracePeriodSeconds: {{ add $values.drainSeconds 15 }}
      containers:
        - name: worker
          {{- include "graphmill.image" . | nindent 10 }}
          {{- include "graphmill.confined" . | nindent 10 }}
          args:
            - worker
            - --url
            - {{ $values.url | default (printf "http://%s-scheduler:8470" (include "graphmill.name" .)) | quote }}
            # Named, so that a pod whose GPU does not work fails, and does not serve on its CPU.
            - --devices
            - {{ join "," $devices | default "cpu" | quote }}
            - --cache-size
            - {{ quote $values.cacheSize }}
            - --probes
            - 0.0.0.0:8472
          env:
            {{- include "graphmill.fromSecret" (list . "GRAPHMILL_TOKEN" "GRAPHMILL_WORKER_TOKEN") | nindent 12 }}
            - name: GRAPHMILL_DRAIN_SECONDS
              value: {{ int $values.drainSeconds | quote }}
            {{- if and $cores (not (hasKey $values.env "OMP_NUM_THREADS")) }}
            # The pod's cores for each worker, rounded up. Torch would count the node's.
            - name: OMP_NUM_THREADS
              value: {{ divf $cores (max 1 (len $devices)) | ceil | int | quote }}
            {{- end }}
            {{- include "graphmill.env" $values.env | indent 12 }}
          ports:
            - {name: probes, containerPort: 8472}
          startupProbe:
            httpGet: {path: /healthz, port: probes}
            periodSeconds: 2
            failureThreshold: 60
          # Not /readyz: a worker waits for an absent scheduler, and keeps its results meanwhile.
          livenessProbe:
            httpGet: {path: /healthz, port: probes}
            timeoutSeconds: 5
            failureThreshold: 6
          # A rollout goes on only once the new pod's workers have joined.
          readinessProbe:
            httpGet: {path: /readyz, port: probes}
            periodSeconds: 5
            timeoutSeconds: 5
          resources: {{ toJson $resources }}
          volumeMounts:
            - {name: cache, mountPath: /var/cache/graphmill}
            - {name: tmp, mountPath: /tmp}
            # CUDA and Triton keep their kernels here.
            - {name: home, mountPath: /home/graphmill}
            {{- range $values.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - {name: cache, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        - {name: home, emptyDir: {}}
        {{- range $values.volumes }}
        - {{ toJson . }}
        {{- end }}
