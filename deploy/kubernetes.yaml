# Needs Kubernetes 1.30, the image of deploy/Dockerfile, and a secret with a key on each line:
#   kubectl create secret generic tokenmill --from-file=api-keys
apiVersion: v1
kind: ConfigMap
metadata:
  name: tokenmill
data:
  tokenmill.toml: |
    api_key_file = "/run/secrets/tokenmill/api-keys"
    log_format = "json"

    [[models]]
    model = "HuggingFaceTB/SmolLM2-360M-Instruct"
    quantization = "int8"
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tokenmill
spec:
  replicas: 1
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: tokenmill
  template:
    metadata:
      labels: *labels
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # The pause before SIGTERM, --drain-timeout, and the 8 seconds that may follow it.
      terminationGracePeriodSeconds: 35
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: tokenmill
          image: tokenmill:0.1.0
          args: [--config, /etc/tokenmill/tokenmill.toml]
          ports:
            - {name: http, containerPort: 8000}
          # The threads and the KV cache are sized from these limits.
          resources:
            limits: {cpu: "4", memory: 4Gi}
          # A server is alive while it downloads and loads, however long that takes.
          startupProbe:
            httpGet: {path: /health/live, port: http}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /health/live, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
          lifecycle:
            # SIGTERM closes the port, so the Service has to drop the pod first.
            preStop:
              sleep: {seconds: 5}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/tokenmill, readOnly: true}
            - {name: keys, mountPath: /run/secrets/tokenmill, readOnly: true}
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: config, configMap: {name: tokenmill}}
        - {name: keys, secret: {secretName: tokenmill}}
        # With a PersistentVolumeClaim here, a new pod downloads nothing.
        - {name: cache, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: tokenmill
spec:
  selector:
    app.kubernetes.io/name: tokenmill
  ports:
    - {name: http, port: 8000, targetPort: http}
