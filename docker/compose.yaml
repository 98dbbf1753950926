# docker/run sets the variables and mounts the data.
name: dali-mix

services:
  cpu: &benchmark
    build:
      context: ..
      dockerfile: docker/Dockerfile
    image: dali-mix-benchmark
    user: ${HOST_USER:?run docker/run, or set HOST_USER to your uid:gid}
    init: true
    network_mode: none
    # The peers' DataLoader workers send their batches through shared memory.
    shm_size: 32gb
    volumes:
      - type: bind
        source: ${REPORTS:-../reports}
        target: /opt/dali_mix/reports
        bind:
          create_host_path: false # Docker would make it as root

  gpu:
    <<: *benchmark
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu, compute, utility, video]
