# For the KubeRay operator. The image is the Dockerfile's for DEVICE=gpu, with `ray[serve]` added.
# The secret is made as in ../kubernetes/kvmeld.yaml.
apiVersion: ray.io/v1
kind: RayService
metadata: {name: kvmeld}
spec:
  serveConfigV2: |
    applications:
      - name: kvmeld
        import_path: kvmeld.api.ray:build
        args: {adapter: smollm2}
        deployments:
          - name: kvmeld
            num_replicas: 2
            ray_actor_options: {num_gpus: 1, num_cpus: 4}
  rayClusterConfig:
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          containers:
            - name: ray-head
              image: kvmeld:ray
              env: &environment
                - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
                - name: KVMELD_API_KEY
                  valueFrom: {secretKeyRef: {name: kvmeld, key: api-key}}
              resources: {limits: {cpu: "2", memory: 8Gi}}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 2
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: ray-worker
                image: kvmeld:ray
                env: *environment
                resources: {limits: {cpu: "4", memory: 24Gi, nvidia.com/gpu: 1}}
