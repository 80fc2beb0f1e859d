apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {name: worker}
spec:
  scaleTargetRef: {name: worker}
  cooldownPeriod: 30
  triggers:
    - type: rabbitmq
      metadata: {host: "http://rabbit.invalid", queueName: jobs, mode: MessageRate, value: "5"}
