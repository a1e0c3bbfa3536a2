x-image: &image
  build:
    args:
      DEVICE: gpu
  image: deformserve:gpu

services:
  deformserve:
    <<: *image
    # The later file takes precedence.
    env_file: !override
      - docker/gpu.env
      - path: deformserve.env
        required: false
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]

  export: *image
