apiVersion: v1
kind: Service
metadata:
  name: gateway
spec:
  selector: {app.kubernetes.io/name: tailrace-gateway}
  ports: [{name: http, port: 8000, targetPort: http}]
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: storage
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 100Gi}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: gateway
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: tailrace-gateway}
  template:
    metadata:
      labels: {app.kubernetes.io/name: tailrace-gateway}
    spec:
      terminationGracePeriodSeconds: 40
      automountServiceAccountToken: false
      enableServiceLinks: false # a service named `tailrace` would set TAILRACE_PORT
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      affinity: # only the pods of one node can share a ReadWriteOnce volume
        podAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {app.kubernetes.io/name: tailrace-gateway}
      volumes:
        - {name: storage, persistentVolumeClaim: {claimName: storage}}
        - {name: tmp, emptyDir: {}} # a running batch keeps its rows here
      containers:
        - name: gateway
          image: tailrace:gateway
          args: [gateway]
          env:
            - name: REDIS_PASSWORD
              valueFrom:
                secretKeyRef: {name: tailrace, key: redis-password}
            - name: GATEWAY_API_KEY
              valueFrom:
                secretKeyRef: {name: tailrace, key: api-key}
            - {name: TAILRACE_REDIS, value: "redis://:$(REDIS_PASSWORD)@redis:6379"}
            - {name: TAILRACE_API_KEY, value: "default:$(GATEWAY_API_KEY)"}
            - {name: TAILRACE_QUEUE, value: default} # named, so that it takes calls before any worker has run
            - {name: TAILRACE_HOST, value: 0.0.0.0}
            - {name: TAILRACE_PORT, value: "8000"}
            - {name: TAILRACE_DRAIN_SECONDS, value: "25"}
            - {name: TMPDIR, value: /tmp}
            - {name: TAILRACE_STORAGE, value: /var/lib/tailrace}
            - {name: TAILRACE_ALLOWED_MEDIA_DOMAINS, value: ""} # the hosts of image URLs, separated by spaces
          volumeMounts:
            - {name: storage, mountPath: /var/lib/tailrace}
            - {name: tmp, mountPath: /tmp}
          ports: [{name: http, containerPort: 8000}]
          lifecycle:
            preStop: # it stops listening at SIGTERM, which must not come before the service has dropped it
              exec:
                command: [sleep, "5"]
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            initialDelaySeconds: 10
            timeoutSeconds: 5
          resources:
            requests: {cpu: 250m, memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
