# Three nodes behind one Service. docs/deploy.md says what to change, and how to make the Secret.
apiVersion: v1
kind: ConfigMap
metadata:
  name: snowshed
data:
  snowshed.toml: |
    [server]
    resp = "0.0.0.0:6380"
    http = "0.0.0.0:8380"
    threads = 2
    log = "json"

    [store]
    url = "${REDIS_URL}"

    [origin.shop]
    url = "${DATABASE_URL}"

    [cache.product]
    origin = "shop"
    query = "SELECT id, name, price FROM products WHERE id = :key"
    key = { type = "int" }

    [caller.app]
    token = "${APP_TOKEN}"
    can = ["read", "invalidate"]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: snowshed
spec:
  replicas: 3
  selector:
    matchLabels:
      app.kubernetes.io/name: snowshed
  # An old node stops only once its replacement is ready.
  strategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  template:
    metadata:
      labels:
        app.kubernetes.io/name: snowshed
    spec:
      # 5 s of shutdown_delay, up to 15 s of draining, and up to `liveness` to leave the fleet.
      terminationGracePeriodSeconds: 30
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: snowshed
          # Build it from deploy/Dockerfile, and push it to your registry.
          image: registry.example.com/snowshed:0.1.0
          envFrom:
            - secretRef:
                name: snowshed
          ports:
            - name: resp
              containerPort: 6380
            - name: http
              containerPort: 8380
          readinessProbe:
            httpGet:
              path: /readyz
              port: http
            periodSeconds: 1
            failureThreshold: 2
          livenessProbe:
            httpGet:
              path: /healthz
              port: http
            periodSeconds: 10
            timeoutSeconds: 5
          resources:
            requests:
              cpu: 500m
              memory: 1Gi
            # `memory`, 512 MiB for large values on their way, and room for connections.
            limits:
              memory: 1Gi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          # The whole folder: a file that is mounted with subPath is never updated.
          volumeMounts:
            - name: config
              mountPath: /etc/snowshed
              readOnly: true
      volumes:
        - name: config
          configMap:
            name: snowshed
---
apiVersion: v1
kind: Service
metadata:
  name: snowshed
spec:
  selector:
    app.kubernetes.io/name: snowshed
  ports:
    - name: resp
      port: 6380
      targetPort: resp
    - name: http
      port: 8380
      targetPort: http
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: snowshed
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: snowshed
