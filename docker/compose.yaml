# docker compose -f docker/compose.yaml run --rm rtx
x-matrix: &matrix
  command: [matrix, /opt/project/models/matrix.toml, -o, /results]
x-gpu: &gpu
  resources:
    reservations:
      devices:
        - { driver: nvidia, count: 1, capabilities: [gpu] }

services:
  # With no GPU: engines are built, and emulated.
  rtx:
    <<: *matrix
    build: { context: .., dockerfile: docker/rtx.Dockerfile }
    volumes: ["rtx:/results"]
  rtx-gpu:
    <<: *matrix
    build: { context: .., dockerfile: docker/rtx.Dockerfile }
    volumes: ["rtx-gpu:/results"]
    deploy: *gpu
  tensorrt:
    <<: *matrix
    build: { context: .., dockerfile: docker/tensorrt.Dockerfile }
    volumes: ["tensorrt:/results"]
    deploy: *gpu

volumes:
  rtx:
  rtx-gpu:
  tensorrt:
