{{/* The labels of a component. Takes (list $ COMPONENT). */}}
{{- define "graphkiln.labels" -}}
app.kubernetes.io/name: graphkiln
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . | quote }}
{{- end }}

{{/* What every pod has. Its list of volumes comes last, so that a pod can add to it. */}}
{{- define "graphkiln.pod" -}}
{{- if eq (empty .Values.store.url) (empty .Values.store.claim) }}
{{- fail "The farm needs one store. Set either store.url or store.claim." }}
{{- end -}}
serviceAccountName: {{ .Values.serviceAccountName | quote }}
automountServiceAccountToken: false
{{- /* Or a Service called graphkiln would set GRAPHKILN_* variables. */}}
enableServiceLinks: false
{{- /* The pause container is then process 1, and reaps what a killed stage leaves. */}}
shareProcessNamespace: true
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
securityContext:
  runAsNonRoot: true
  runAsUser: 1000
  fsGroup: 1000
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
volumes:
  - {name: scratch, emptyDir: {}}
  {{- with .Values.store.claim }}
  - {name: store, persistentVolumeClaim: {claimName: {{ quote . }}}}
  {{- end }}
{{- end }}

{{/* What every container has. So too its list of mounts. */}}
{{- define "graphkiln.container" -}}
image: {{ required "Set image to one that is built from the Dockerfile." .Values.image | quote }}
envFrom:
  - secretRef: {name: {{ .Values.secret | quote }}}
env:
  - {name: GRAPHKILN_STORE, value: {{ .Values.store.url | default "/store" | quote }}}
securityContext:
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
volumeMounts:
  - {name: scratch, mountPath: /tmp}
  {{- if .Values.store.claim }}
  - {name: store, mountPath: /store}
  {{- end }}
{{- end }}

{{/*
Readiness of `graphkiln COMMAND`. It is no liveness probe: the check fails while Redis is away,
which the process outlasts with its work in hand.
*/}}
{{- define "graphkiln.readiness" -}}
readinessProbe:
  exec: {command: [graphkiln, {{ . }}, --check]}
  periodSeconds: 30
  timeoutSeconds: 10
{{- end }}
