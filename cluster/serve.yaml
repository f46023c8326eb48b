# The service on Ray Serve: `serve run cluster/serve.yaml`, or `serve deploy` on a running cluster.
# Every node needs MANYARMS_STORE, a postgresql:// address, and MANYARMS_API_KEY in its environment.
http_options: {host: 127.0.0.1, port: 8000}   # 0.0.0.0 opens it to other machines
applications:
  - name: manyarms
    route_prefix: /
    import_path: manyarms.bandits.serving.ray_serve:application
    args: {}                                  # such as {bandits: [home], window: 600}
    deployments:
      - name: Bandits
        max_ongoing_requests: 256             # the requests in hand are committed together
        ray_actor_options: {num_cpus: 1}
        logging_config: {enable_access_log: false}
        autoscaling_config: {min_replicas: 2, max_replicas: 16, target_ongoing_requests: 32}
