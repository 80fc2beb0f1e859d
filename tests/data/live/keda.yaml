# What `kubectl get scaledobject,hpa,deployment -o yaml` prints. The query has the form of llm-d-autoscaling's.
apiVersion: v1
kind: List
metadata: {resourceVersion: ""}
items:
- apiVersion: keda.sh/v1alpha1
  kind: ScaledObject
  metadata:
    annotations:
      kubectl.kubernetes.io/last-applied-configuration: |
        {"apiVersion":"keda.sh/v1alpha1","kind":"ScaledObject","spec":{"maxReplicaCount":2}}
    creationTimestamp: "2026-01-05T12:00:00Z"
    finalizers: [finalizer.keda.sh]
    generation: 3
    labels: {scaledobject.keda.sh/name: chat}
    managedFields:
    - {manager: keda, operation: Update, fieldsType: FieldsV1, fieldsV1: {"f:spec": {".": {}}}}
    name: chat
    namespace: serving
    resourceVersion: "17"
    uid: 00000000-0000-0000-0000-000000000001
  spec:
    advanced:
      horizontalPodAutoscalerConfig: {name: chat-scaler}
      scalingModifiers: {}
    maxReplicaCount: 6
    minReplicaCount: 1
    scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: chat}
    triggers:
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: http://prometheus.example:9090
        threshold: "9000"
        query: |
          ((sum(rate(llm_d_epp_request_total[1m])) or vector(0))
            + (sum(rate(llm_d_epp_request_error_total{error_code="ServiceUnavailable"}[1m])) or vector(0)))
          * (((sum(rate(vllm:prefix_cache_queries_total[1m]))
               / clamp_min(sum(rate(vllm:request_success_total[1m])), 0.001)) or vector(4000))
            + 3 * ((sum(rate(vllm:generation_tokens_total[1m]))
               / clamp_min(sum(rate(vllm:request_success_total[1m])), 0.001)) or vector(100)))
  status:
    conditions: [{type: Ready, status: "True", reason: ScaledObjectReady}]
    hpaName: chat-scaler
- apiVersion: autoscaling/v2
  kind: HorizontalPodAutoscaler
  metadata:
    name: chat-scaler
    namespace: serving
    ownerReferences: [{apiVersion: keda.sh/v1alpha1, kind: ScaledObject, name: chat, controller: true}]
  spec:
    maxReplicas: 6
    metrics: [{type: External, external: {metric: {name: s0-prometheus}, target: {type: AverageValue, averageValue: 9k}}}]
    scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: chat}
- apiVersion: apps/v1
  kind: Deployment
  metadata: {name: chat, namespace: serving}
  spec:
    replicas: 3
    template:
      metadata: {creationTimestamp: null}
      spec:
        containers:
        - name: vllm
          image: vllm/vllm-openai:v0.31.0
          args: [--max-num-seqs, $(SEQS), --max-num-batched-tokens=4K, --shutdown-timeout, "45"]
          env: [{name: SEQS, value: "32"}, {name: TOKEN, valueFrom: {secretKeyRef: {name: hub, key: token}}}]
          lifecycle: {preStop: {exec: {command: [/bin/sleep, "15"]}}}
          resources: {limits: {nvidia.com/gpu: "2"}, requests: {nvidia.com/gpu: "2"}}
        securityContext: {}
        terminationGracePeriodSeconds: 120
  status: {readyReplicas: 3}
