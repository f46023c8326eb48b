# One run on a Ray cluster of its own, with KubeRay 1.6 or later. Build YOUR_IMAGE from cluster/Dockerfile.
# Apply volume.yaml first. Only the head mounts it. It holds the run folders, and any experiments of your own.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: manyarms
spec:
  entrypoint: >-
    python /home/ray/manyarms-source/cluster/submit.py
    run /home/ray/manyarms-source/experiments/fedex.yaml --out /data/runs/fedex --resume --set workers=4
  backoffLimit: 3                   # each retry gets a new cluster, and continues from the volume's checkpoint
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 3600     # an hour to copy results from the head; the volume outlives it
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    autoscalerOptions: {version: v2, idleTimeoutSeconds: 60}
    headGroupSpec:
      rayStartParams: {num-cpus: "0", disable-usage-stats: "true"}
      template:
        spec:
          securityContext: {fsGroup: 100}   # the group of the image's user
          containers:
            - name: ray-head
              image: YOUR_IMAGE
              resources:
                limits: {cpu: "2", memory: 8Gi}
              volumeMounts:
                - {name: data, mountPath: /data}
          volumes:
            - name: data
              persistentVolumeClaim: {claimName: manyarms}
    workerGroupSpecs:
      - groupName: cpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: ray-worker
                image: YOUR_IMAGE
                resources:
                  limits: {cpu: "2", memory: 8Gi}
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray-worker
                image: YOUR_IMAGE
                resources:
                  limits: {cpu: "4", memory: 16Gi, nvidia.com/gpu: 1}
