apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-dashboard
  labels: {{- include "graphkiln.labels" (list $ "dashboard") | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "graphkiln.labels" (list $ "dashboard") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "graphkiln.labels" (list $ "dashboard") | nindent 8 }}
    spec:
      {{- include "graphkiln.pod" . | nindent 6 }}
      containers:
        - name: dashboard
          command: [graphkiln, serve, --host, 0.0.0.0, --port, "8700"]
          ports: [{name: http, containerPort: 8700}]
          resources:
            requests: {cpu: 100m, memory: 256Mi}
          readinessProbe:
            httpGet: {path: /healthz, port: http}
          {{- include "graphkiln.container" . | nindent 10 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-dashboard
  labels: {{- include "graphkiln.labels" (list $ "dashboard") | nindent 4 }}
spec:
  selector: {{- include "graphkiln.labels" (list $ "dashboard") | nindent 4 }}
  ports: [{name: http, port: 8700, targetPort: http}]
{{- if .Values.autoscaling }}
---
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  name: {{ .Release.Name }}-dashboard
  labels: {{- include "graphkiln.labels" (list $ "dashboard") | nindent 4 }}
spec:
  secretTargetRef:
    - {parameter: token, name: {{ .Values.secret | quote }}, key: GRAPHKILN_TOKEN}
{{- end }}
