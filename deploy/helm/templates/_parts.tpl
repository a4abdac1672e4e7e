{{/* What every object's name starts with. */}}
{{- define "graphmill.name" -}}
{{- contains "graphmill" .Release.Name | ternary .Release.Name (printf "%s-graphmill" .Release.Name) -}}
{{- end -}}

{{- define "graphmill.secret" -}}
{{- .Values.secret.name | default (include "graphmill.name" .) -}}
{{- end -}}

{{/* These take a list: the root, and then a component's name. */}}

{{- define "graphmill.selector" -}}
app.kubernetes.io/name: graphmill
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end -}}

{{- define "graphmill.metadata" -}}
name: {{ include "graphmill.name" (first .) }}-{{ last . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- include "graphmill.selector" . | nindent 2 }}
{{- end -}}

{{/* The part of a pod's spec that all components share. */}}
{{- define "graphmill.pod" -}}
{{- $root := first . -}}
# A Service named graphmill would otherwise set GRAPHMILL_PORT.
enableServiceLinks: false
automountServiceAccountToken: false
# As process 1, a server would ignore a SIGTERM while it starts, and inherit orphans to reap.
shareProcessNamespace: true
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- with $root.Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- range $field, $value := pick (get $root.Values (last .)) "nodeSelector" "affinity" "serviceAccountName" "runtimeClassName" }}
{{- if $value }}
{{ $field }}: {{ toJson $value }}
{{- end }}
{{- end }}
{{- end -}}

{{- define "graphmill.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end -}}

{{- define "graphmill.confined" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end -}}

{{/* A variable from the Secret. It takes the root, the variable's name and the key. */}}
{{- define "graphmill.fromSecret" -}}
- name: {{ index . 1 }}
  valueFrom:
    secretKeyRef: {name: {{ include "graphmill.secret" (first .) | quote }}, key: {{ last . }}}
{{- end -}}

{{/* A user's variables. Kubernetes would expand a $(NAME) in one, unless its $ is doubled. */}}
{{- define "graphmill.env" -}}
{{- range $name, $value := . }}
- name: {{ quote $name }}
  value: {{ kindIs "string" $value | ternary (toString $value) (toJson $value) | replace "$" "$$" | quote }}
{{- end }}
{{- end -}}
