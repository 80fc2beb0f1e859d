apiVersion: apps/v1
kind: Deployment
metadata: {name: chat}
spec:
  replicas: 3
  selector: {matchLabels: {app: chat}}
  template:
    metadata: {labels: {app: chat}}
    spec:
      containers:
        - name: vllm
          image: example/vllm
          command: [sh, -c, "vllm serve example/chat --api-key abc --max-num-seqs=8"]
          resources: {limits: {amd.com/gpu: 2}}
