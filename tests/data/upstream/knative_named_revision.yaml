apiVersion: serving.knative.dev/v1
kind: Service
metadata: {name: chat}
spec:
  template:
    metadata:
      name: chat-v7
      annotations:
        autoscaling.knative.dev/metric: rps
        autoscaling.knative.dev/target: "3"
        autoscaling.knative.dev/max-scale: "100"
    spec:
      containers:
        - image: example/chat
          resources: {limits: {nvidia.com/gpu: "2"}}
  traffic:
    - {revisionName: chat-v7, percent: 100}
