{{- range $name, $own := .Values.pools }}
{{- $pool := mergeOverwrite (deepCopy $.Values.worker) $own }}
{{- $component := printf "worker-%s" $name }}
{{- if gt (int $pool.minReplicas) (int $pool.maxReplicas) }}
{{- fail (printf "The pool %s has minReplicas over maxReplicas." $name) }}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $.Release.Name }}-{{ $component }}
  labels: {{- include "graphkiln.labels" (list $ $component) | nindent 4 }}
spec:
  {{- if not $.Values.autoscaling }}
  replicas: {{ $pool.minReplicas }}
  {{- end }}
  selector:
    matchLabels: {{- include "graphkiln.labels" (list $ $component) | nindent 6 }}
  template:
    metadata:
      labels: {{- include "graphkiln.labels" (list $ $component) | nindent 8 }}
    spec:
      # On SIGTERM a worker takes no more tasks, and finishes those that it has.
      terminationGracePeriodSeconds: {{ int $pool.drainSeconds }}
      nodeSelector: {{ toJson $pool.nodeSelector }}
      tolerations: {{ toJson $pool.tolerations }}
      {{- include "graphkiln.pod" $ | nindent 6 }}
      containers:
        - name: worker
          command: [graphkiln, worker, --concurrency, {{ quote $pool.slots }}]
          # With whole cores and equal limits, a static CPU manager keeps other pods off them.
          resources:
            requests: {cpu: {{ quote $pool.slots }}, memory: {{ quote $pool.memory }}}
            limits: {cpu: {{ quote $pool.slots }}, memory: {{ quote $pool.memory }}}
          {{- include "graphkiln.readiness" "worker" | nindent 10 }}
          {{- include "graphkiln.container" $ | nindent 10 }}
{{- if $.Values.autoscaling }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ $.Release.Name }}-{{ $component }}
  labels: {{- include "graphkiln.labels" (list $ $component) | nindent 4 }}
spec:
  scaleTargetRef: {name: {{ $.Release.Name }}-{{ $component }}}
  minReplicaCount: {{ $pool.minReplicas }}
  maxReplicaCount: {{ $pool.maxReplicas }}
  triggers:
    {{- range $pool.scaleOn }}
    - type: metrics-api
      authenticationRef: {name: {{ $.Release.Name }}-dashboard}
      metadata:
        url: http://{{ $.Release.Name }}-dashboard.{{ $.Release.Namespace }}.svc:8700/metrics
        authMode: bearer
        format: prometheus
        valueLocation: {{ eq . "all" | ternary "graphkiln_tasks" (printf "graphkiln_backlog{target=%q}" .) | quote }}
        targetValue: {{ quote $pool.slots }}
    {{- end }}
{{- end }}
{{- end }}
