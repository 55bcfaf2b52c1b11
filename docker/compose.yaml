# One node on a GPU. Put node.toml, data/ and secrets/ beside this file: docs/operating.md.
services:
  node:
    image: muster
    build:
      context: ..
      dockerfile: docker/Dockerfile
    command: ["${ROLE:-miner}"]
    init: true
    restart: unless-stopped
    stop_grace_period: 270s  # A validator takes up to stop_timeout to cast its vote.
    environment:
      MUSTER_HTTP__HOST: 0.0.0.0
      MUSTER_HTTP__PORT: "9956"
      MUSTER_P2P__HOST: 0.0.0.0
      MUSTER_P2P__PORT: "31400"
    ports:
      - "31400:31400"
      - "127.0.0.1:9956:9956"
    volumes:
      - state:/var/lib/muster
      - ./node.toml:/etc/muster/node.toml:ro
      - ./data:/etc/muster/data:ro
      - ./secrets:/run/secrets:ro
    read_only: true
    tmpfs: [/tmp]
    shm_size: 1gb
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    ulimits:
      nofile: 8192
    logging:
      driver: local
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]

volumes:
  state:
