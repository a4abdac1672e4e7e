{{- if .Values.scheduler.enabled }}
{{- $this := list . "scheduler" }}
{{- $values := .Values.scheduler }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "graphmill.metadata" $this | nindent 2 }}
spec:
  replicas: {{ $values.replicas }}
  strategy:
    type: {{ $values.strategy }}
    {{- if eq $values.strategy "RollingUpdate" }}
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
    {{- end }}
  selector:
    matchLabels:
      {{- include "graphmill.selector" $this | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "graphmill.selector" $this | nindent 8 }}
      annotations:
        # A changed secret replaces the pods.
        checksum/secret: {{ toJson .Values.secret.values | sha256sum | quote }}
        {{- with $values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      {{- include "graphmill.pod" $this | nindent 6 }}
      tolerations: {{ toJson $values.tolerations }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "graphmill.selector" $this | nindent 14 }}
      terminationGracePeriodSeconds: 30
      containers:
        - name: scheduler
          {{- include "graphmill.image" . | nindent 10 }}
          {{- include "graphmill.confined" . | nindent 10 }}
          args: [scheduler, --host, 0.0.0.0, --port, "8470"]
          envFrom:
            - secretRef: {name: {{ include "graphmill.secret" . | quote }}}
          env:
            # Named, so that a Secret that lacks one starts no pod. Each scheduler would have its own SQLite.
            {{- range list "GRAPHMILL_TOKEN" "GRAPHMILL_WORKER_TOKEN" "GRAPHMILL_DATABASE" (ternary "REDIS_PASSWORD" "GRAPHMILL_BROKER" .Values.redis.enabled) }}
            {{- include "graphmill.fromSecret" (list $ . .) | nindent 12 }}
            {{- end }}
            {{- if .Values.redis.enabled }}
            - name: GRAPHMILL_BROKER
              value: redis://:$(REDIS_PASSWORD)@{{ include "graphmill.name" . }}-redis.{{ .Release.Namespace }}.svc:6379/0
            {{- end }}
            - name: GRAPHMILL_BLOBS
              value: {{ .Values.blobs.url | default "/var/lib/graphmill/blobs" | quote }}
            {{- include "graphmill.env" $values.env | indent 12 }}
          ports:
            - {name: http, containerPort: 8470}
          # It listens only once the database is migrated, which may take minutes.
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 900
          # Not /readyz: a restart would not bring the database back.
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          lifecycle:
            # It serves on until every node has taken it out of the Service.
            preStop:
              exec: {command: [sleep, "3"]}
          resources: {{ toJson $values.resources }}
          volumeMounts:
            - {name: home, mountPath: /var/lib/graphmill}
            - {name: tmp, mountPath: /tmp}
            {{- range $values.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - name: home
          {{- with .Values.blobs.claim }}
          persistentVolumeClaim: {claimName: {{ quote . }}}
          {{- else }}
          emptyDir: {}
          {{- end }}
        - {name: tmp, emptyDir: {}}
        {{- range $values.volumes }}
        - {{ toJson . }}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "graphmill.metadata" $this | nindent 2 }}
  annotations: {{ toJson $values.service.annotations }}
spec:
  type: {{ $values.service.type }}
  selector:
    {{- include "graphmill.selector" $this | nindent 4 }}
  ports:
    - {name: http, port: 8470, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "graphmill.metadata" $this | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      {{- include "graphmill.selector" $this | nindent 6 }}
{{- end }}
