# Build the Dockerfile with DEVICE=gpu, push it, and name it under `image`. Then:
#   kubectl create secret generic kvmeld --from-literal=api-key="$(openssl rand -hex 32)"
#   kubectl apply -f deploy/kubernetes
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: kvmeld}
spec:
  serviceName: kvmeld
  replicas: 1
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: kvmeld}
  template:
    metadata:
      labels: {app: kvmeld}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      enableServiceLinks: false # they would set KVMELD_PORT
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 65
      securityContext: {runAsNonRoot: true, fsGroup: 10001, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: kvmeld
          image: kvmeld:gpu
          env:
            - name: KVMELD_API_KEY
              valueFrom: {secretKeyRef: {name: kvmeld, key: api-key}}
          ports: [{name: http, containerPort: 8000}]
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {nvidia.com/gpu: 1}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          readinessProbe: {httpGet: {path: /health, port: http}, periodSeconds: 5}
          # The server restarts its own workers, so it is alive as long as it answers at all.
          livenessProbe: {httpGet: {path: /metrics, port: http}, initialDelaySeconds: 30, timeoutSeconds: 5}
          lifecycle:
            preStop: {exec: {command: [sleep, "5"]}} # until the Service has stopped sending
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 8Gi}}
  volumeClaimTemplates:
    - metadata: {name: cache}
      spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 100Gi}}}
---
apiVersion: v1
kind: Service
metadata: {name: kvmeld}
spec:
  selector: {app: kvmeld}
  ports: [{name: http, port: 8000, targetPort: http}]
