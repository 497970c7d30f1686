# vLLM on this machine's GPUs, in Triton's place: `make docker-up VLLM_MODEL=Qwen/Qwen3-8B`.
services:
  triton:
    profiles: [triton]

  # Its port is not published: it checks no key, and trusts the priorities that it is sent.
  vllm:
    image: vllm/vllm-openai:${VLLM_TAG:-v0.32.0}
    restart: unless-stopped
    command:
      - ${VLLM_MODEL:?name the checkpoint}
      - --max-model-len=${VLLM_CONTEXT:-8192}
      - --scheduler-cls=control_plane.vllm.Scheduler
    environment: [HF_TOKEN, PYTHONPATH=/opt/headway]
    volumes: ["../control_plane:/opt/headway/control_plane:ro", "checkpoints:/root/.cache/huggingface"]
    shm_size: 8gb
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

  gateway:
    command:
      - serve
      - --sla=${SLA:-chat}
      - --host=0.0.0.0
      - --config=/etc/headway/gateway.yaml
      - --state=/data
      # The name stands for every container of that service.
      - --url=http://vllm:8000/v1
    depends_on: !override
      valkey: {condition: service_healthy}

volumes:
  checkpoints:
