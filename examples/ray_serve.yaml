# For `serve run` and `serve deploy`, and as the serveConfigV2 of a KubeRay RayService.
http_options:
  host: 127.0.0.1 # 0.0.0.0 on Kubernetes
  port: 8000
applications:
  - name: tokenmill
    import_path: tokenmill.server.ray_app:build
    args:
      model: HuggingFaceTB/SmolLM2-135M-Instruct
      replicas: 2
      threads: 1
      max_model_len: 1024
      kv_cache_memory: 128MiB
    deployments:
      - name: front-end
        num_replicas: 1
