apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ .Release.Name }}-scheduler
  labels: {{- include "graphkiln.labels" (list $ "scheduler") | nindent 4 }}
spec:
  serviceName: {{ .Release.Name }}-scheduler
  replicas: {{ .Values.scheduler.replicas }}
  selector:
    matchLabels: {{- include "graphkiln.labels" (list $ "scheduler") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "graphkiln.labels" (list $ "scheduler") | nindent 8 }}
    spec:
      {{- include "graphkiln.pod" . | nindent 6 }}
        {{- with .Values.scheduler.modelsClaim }}
        - {name: models, persistentVolumeClaim: {claimName: {{ quote . }}, readOnly: true}}
        {{- end }}
      containers:
        - name: scheduler
          command: [graphkiln, scheduler]
          resources:
            requests: {cpu: 100m, memory: 512Mi}
          {{- include "graphkiln.readiness" "scheduler" | nindent 10 }}
          {{- include "graphkiln.container" . | nindent 10 }}
            - {name: state, mountPath: /state}
            {{- if .Values.scheduler.modelsClaim }}
            - {name: models, mountPath: /work, readOnly: true}
            {{- end }}
  # The schedules' keys, by which they come back if Redis loses its data.
  volumeClaimTemplates:
    - metadata: {name: state}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: 1Gi}}
