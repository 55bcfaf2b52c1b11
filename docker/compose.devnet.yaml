# A devnet, a validator and two miners, with mosquitto, Prometheus and Grafana:
#   docker compose -f docker/compose.devnet.yaml up --build
# The status page is on port 9956, Prometheus on 9090 and Grafana on 3000, all on loopback.
x-muster: &muster
  image: muster
  pull_policy: never
  init: true
  volumes:
    - swarm:/var/lib/muster
    - ./devnet/set-up:/set-up:ro
    - ../configs/run.toml:/run.toml:ro

x-node: &node
  <<: *muster
  restart: on-failure
  depends_on:
    set-up:
      condition: service_completed_successfully

x-settings: &settings
  MUSTER_FOLDER: ""
  MUSTER_HTTP__HOST: 0.0.0.0
  MUSTER_MQTT__HOST: mosquitto
  MUSTER_STOP_TIMEOUT: "0"
  MUSTER_TRAINING__DEVICE: cpu
  MUSTER_TRAINING__THREADS: "1"

services:
  devnet:
    <<: *muster
    # The other services use this image. Builds of one tag would run side by side, and collide.
    build:
      context: ..
      dockerfile: docker/Dockerfile
      args:
        TORCH: ${TORCH:-cuda}
        TORCH_INDEX: ${TORCH_INDEX:-}
    command: [devnet, --host, 0.0.0.0, --block-time, "0.5"]
    healthcheck:
      test: [CMD, python, -c, "import socket; socket.create_connection(('127.0.0.1', 9955))"]
      interval: 3s
      retries: 20
  set-up:
    <<: *muster
    entrypoint: [sh, /set-up, "http://devnet:9955", /run.toml]
    command: []
    healthcheck:
      disable: true
    depends_on:
      devnet:
        condition: service_healthy
  validator:
    <<: *node
    command: [validator]
    environment: {<<: *settings, MUSTER_CONFIG: validator.toml, MUSTER_P2P__HOST: 172.30.99.10}
    networks: {default: {ipv4_address: 172.30.99.10}}
    ports: ["127.0.0.1:9956:9956"]
  miner-1:
    <<: *node
    environment: {<<: *settings, MUSTER_CONFIG: miner-1.toml, MUSTER_P2P__HOST: 172.30.99.11}
    networks: {default: {ipv4_address: 172.30.99.11}}
  miner-2:
    <<: *node
    environment: {<<: *settings, MUSTER_CONFIG: miner-2.toml, MUSTER_P2P__HOST: 172.30.99.12}
    networks: {default: {ipv4_address: 172.30.99.12}}

  mosquitto:
    image: eclipse-mosquitto:2.0.20
    command: [mosquitto, -c, /mosquitto-no-auth.conf]
    ports: ["127.0.0.1:1883:1883"]
  prometheus:
    image: prom/prometheus:v2.53.3
    volumes:
      - ./devnet/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../configs/prometheus/alerts.yml:/etc/prometheus/alerts.yml:ro
    ports: ["127.0.0.1:9090:9090"]
  grafana:
    image: grafana/grafana:11.4.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /dashboards/muster.json
    volumes:
      - ./devnet/grafana.yml:/etc/grafana/provisioning/datasources/prometheus.yml:ro
      - ../configs/grafana:/dashboards:ro
    ports: ["127.0.0.1:3000:3000"]

networks:
  default:
    ipam:
      config:
        - subnet: 172.30.99.0/24

volumes:
  swarm:
