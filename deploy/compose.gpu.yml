# docker compose -f docker-compose.yml -f deploy/compose.gpu.yml up --build
services:
  kvmeld:
    build: {args: {DEVICE: gpu}}
    shm_size: 8gb # vLLM's processes talk through shared memory
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
