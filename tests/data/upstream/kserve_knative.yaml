apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata: {name: chat}
spec:
  predictor:
    minReplicas: 1
    maxReplicas: 40
    scaleMetric: concurrency
    scaleTarget: 4
    model:
      modelFormat: {name: huggingface}
      storageUri: "pvc://models/chat"
      args: [--max_num_seqs=64]
      resources: {requests: {nvidia.com/gpu: "8"}}
