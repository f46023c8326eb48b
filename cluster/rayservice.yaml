# The service on a Ray cluster of its own, with KubeRay 1.6 or later. Build YOUR_IMAGE from cluster/Dockerfile.
# First: kubectl create secret generic manyarms --from-literal=MANYARMS_STORE=... --from-literal=MANYARMS_API_KEY=...
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: manyarms
spec:
  serveConfigV2: |
    http_options: {host: 0.0.0.0, port: 8000}
    applications:
      - name: manyarms
        route_prefix: /
        import_path: manyarms.bandits.serving.ray_serve:application
        args: {}
        deployments:
          - name: Bandits
            max_ongoing_requests: 256
            ray_actor_options: {num_cpus: 1}
            logging_config: {enable_access_log: false}
            autoscaling_config: {min_replicas: 2, max_replicas: 16, target_ongoing_requests: 32}
  rayClusterConfig:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    autoscalerOptions: {version: v2, idleTimeoutSeconds: 60}
    headGroupSpec:
      rayStartParams: {num-cpus: "0", disable-usage-stats: "true"}
      template:
        spec:
          containers:
            - name: ray-head
              image: YOUR_IMAGE
              resources:
                limits: {cpu: "2", memory: 8Gi}
    workerGroupSpecs:
      - groupName: replicas
        replicas: 2
        minReplicas: 2
        maxReplicas: 16
        rayStartParams: {num-cpus: "1"}       # one replica a pod; the second core is for Ray's proxy
        template:
          spec:
            containers:
              - name: ray-worker
                image: YOUR_IMAGE
                envFrom:
                  - secretRef: {name: manyarms}
                resources:
                  limits: {cpu: "2", memory: 4Gi}
