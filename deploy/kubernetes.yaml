# Two replicas behind vllm-router: kubectl apply -f deploy/kubernetes.yaml
# Build the image from cpu.Dockerfile, and put its name in both places. docs/fleet.md explains more.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: specc-replica
spec:
  serviceName: specc-replicas
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: specc-replica}
  template:
    metadata:
      labels: {app: specc-replica}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 620  # A replica gives its running requests ten minutes.
      securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
      containers:
        - name: specc
          image: specc
          imagePullPolicy: IfNotPresent
          args:
            - serve
            - HuggingFaceTB/SmolLM2-1.7B-Instruct
            - --host=0.0.0.0
            - --cache-tokens=16384
            - --prefix-cache-dir=/cache/prefixes
            - --shutdown-delay=4
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "4", memory: 8Gi}
            limits: {cpu: "4", memory: 8Gi}  # specc starts a thread for each core of this limit.
          startupProbe:  # The first start downloads and compiles the model.
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          volumeMounts:
            - {name: cache, mountPath: /cache}
  volumeClaimTemplates:
    - metadata:
        name: cache
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 25Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: specc-replicas
spec:
  clusterIP: None
  publishNotReadyAddresses: true  # The router checks each replica's health by itself.
  selector: {app: specc-replica}
  ports:
    - {name: http, port: 8000}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: specc-router
spec:
  replicas: 1  # A second router would not know which replica has which prefix.
  selector:
    matchLabels: {app: specc-router}
  template:
    metadata:
      labels: {app: specc-router}
    spec:
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 1000}
      containers:
        - name: router
          image: specc
          imagePullPolicy: IfNotPresent
          command: [vllm-router]
          args:
            - --host=0.0.0.0
            - --port=8000
            - --policy=cache_aware
            - --health-check-interval-secs=1
            - --health-failure-threshold=2
            - --cb-failure-threshold=2
            - --cb-timeout-duration-secs=5
            - --worker-startup-timeout-secs=1800
            - --cors-allowed-origins=http://specc:8000
            - --worker-urls
            - http://specc-replica-0.specc-replicas:8000
            - http://specc-replica-1.specc-replicas:8000
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            httpGet: {path: /readiness, port: http}
---
apiVersion: v1
kind: Service
metadata:
  name: specc
spec:
  selector: {app: specc-router}
  ports:
    - {name: http, port: 8000}
