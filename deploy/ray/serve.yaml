# On a running cluster whose nodes have kvmeld[ray] and KVMELD_API_KEY: serve deploy deploy/ray/serve.yaml
http_options: {host: 127.0.0.1, port: 8000}
applications:
  - name: kvmeld
    import_path: kvmeld.api.ray:build
    args: {adapter: smollm2}
    deployments:
      - name: kvmeld
        num_replicas: 2
        ray_actor_options: {num_gpus: 1, num_cpus: 4}
