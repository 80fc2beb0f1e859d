apiVersion: apps/v1
kind: Deployment
metadata: {name: router}
spec:
  selector: {matchLabels: {app: router}}
  template:
    metadata: {labels: {app: router}}
    spec:
      containers: [{name: router, image: example/router, resources: {limits: {nvidia.com/gpu: 1}}}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: chat}
spec:
  selector: {matchLabels: {app: chat}}
  template:
    metadata: {labels: {app: chat, role: server}}
    spec:
      terminationGracePeriodSeconds: 30
      containers:
        - name: vllm
          image: example/vllm
          args: [--model, example/chat, --api-key, abc, --max-num-seqs, "32", --enable-prefix-caching]
          env: [{name: HF_TOKEN, value: abc}]
          resources: {limits: {nvidia.com/gpu: 4, memory: 64Gi}}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {name: chat}
spec:
  scaleTargetRef: {name: chat}
  minReplicaCount: 4
  maxReplicaCount: 24
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus:9090
        query: sum(avg_over_time(vllm:num_requests_running{model_name="chat"}[1m]))
        threshold: "20"
    - type: cron
      metadata: {timezone: Europe/Berlin, start: "0 8 ? * 1-5", end: "0 18 ? * 1-5", desiredReplicas: "6"}
