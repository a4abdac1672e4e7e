{{- if and .Values.scheduler.enabled .Values.redis.enabled }}
{{- $this := list . "redis" }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "graphmill.metadata" $this | nindent 2 }}
spec:
  replicas: 1
  # With two at once, a task could be sent to one and awaited on the other.
  strategy: {type: Recreate}
  selector:
    matchLabels:
      {{- include "graphmill.selector" $this | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "graphmill.selector" $this | nindent 8 }}
      annotations:
        checksum/secret: {{ get .Values.secret.values "REDIS_PASSWORD" | sha256sum | quote }}
    spec:
      {{- include "graphmill.pod" $this | nindent 6 }}
      tolerations: {{ toJson .Values.redis.tolerations }}
      containers:
        - name: redis
          image: {{ quote .Values.redis.image }}
          {{- include "graphmill.confined" . | nindent 10 }}
          command: [redis-server]
          args: [--bind, 0.0.0.0, --port, "6379", --save, "", --requirepass, $(REDIS_PASSWORD)]
          env:
            {{- include "graphmill.fromSecret" (list . "REDIS_PASSWORD" "REDIS_PASSWORD") | nindent 12 }}
          ports:
            - {name: redis, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: redis}
            periodSeconds: 2
          resources: {{ toJson .Values.redis.resources }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "graphmill.metadata" $this | nindent 2 }}
spec:
  selector:
    {{- include "graphmill.selector" $this | nindent 4 }}
  ports:
    - {name: redis, port: 6379, targetPort: redis}
{{- end }}
