# An InferenceService with what KServe and Knative made from it, as `kubectl get isvc,ksvc,deployment -o yaml` prints.
apiVersion: v1
kind: List
items:
- apiVersion: serving.kserve.io/v1beta1
  kind: InferenceService
  metadata: {name: chat, finalizers: [inferenceservice.finalizers], generation: 1}
  spec:
    predictor:
      containerConcurrency: 8
      maxReplicas: 9
      timeout: 90
      model: {name: "", resources: {}}
  status: {deploymentMode: Knative}
- apiVersion: serving.knative.dev/v1
  kind: Service
  metadata:
    name: chat-predictor
    ownerReferences: [{kind: InferenceService, name: chat, controller: true}]
  spec:
    template:
      metadata: {annotations: {autoscaling.knative.dev/max-scale: "9"}, creationTimestamp: null}
      spec: {containerConcurrency: 8, enableServiceLinks: false, timeoutSeconds: 90}
    traffic: [{latestRevision: true, percent: 100}]
- apiVersion: apps/v1
  kind: Deployment
  metadata:
    name: chat-predictor-00001-deployment
    annotations: {autoscaling.knative.dev/max-scale: "9"}
    labels: {serving.knative.dev/service: chat-predictor}
    ownerReferences: [{kind: Revision, name: chat-predictor-00001, controller: true}]
  spec:
    replicas: 2
    template:
      metadata: {annotations: {autoscaling.knative.dev/max-scale: "9"}}
