# A farm on one machine. docs/operations.md explains it.
#
#   echo "REDIS_PASSWORD=$(openssl rand -hex 24)" > .env
#   echo "DASHBOARD_TOKEN=$(openssl rand -hex 24)" >> .env
#   docker compose up --detach --scale worker=4
#   docker compose run --rm cli submit batch.yaml --wait

name: graphkiln

x-graphkiln: &graphkiln
  image: graphkiln:local  # One for all services, so all have one compiler. `worker` builds it.
  pull_policy: never
  init: true
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: [no-new-privileges:true]
  environment: &environment
    GRAPHKILN_BROKER: redis://redis:6379/0
    GRAPHKILN_BROKER_PASSWORD: ${REDIS_PASSWORD:?Set REDIS_PASSWORD in .env}
    GRAPHKILN_STORE: /store
  depends_on:
    redis: {condition: service_healthy}

x-health: &health
  interval: 30s
  timeout: 10s
  start_period: 30s
  retries: 3

services:
  redis:
    image: redis:7-alpine
    command:
      - redis-server
      - --appendonly
      - "yes"
      - --appendfsync
      - always
      - --maxmemory-policy
      - noeviction
      - --requirepass
      - ${REDIS_PASSWORD:?Set REDIS_PASSWORD in .env}
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD}
    restart: unless-stopped
    volumes: [redis:/data]
    healthcheck:
      test: [CMD-SHELL, redis-cli ping | grep -q PONG]
      interval: 5s
      timeout: 3s
      retries: 12

  worker:
    <<: *graphkiln
    build: .
    command: [graphkiln, worker, --concurrency, "${WORKER_SLOTS:-2}", --memory, "${WORKER_MEMORY:-6GB}"]
    stop_grace_period: 10m  # Time for the running stages to finish.
    volumes: [store:/store]
    healthcheck:
      <<: *health
      test: [CMD, graphkiln, worker, --check]

  scheduler:
    <<: *graphkiln
    command: [graphkiln, scheduler]
    volumes: [store:/store, "${MODELS:-./examples}:/work:ro", state:/state]
    healthcheck:
      <<: *health
      test: [CMD, graphkiln, scheduler, --check]

  dashboard:
    <<: *graphkiln
    command: [graphkiln, serve, --host, 0.0.0.0, --port, "8700"]
    environment:
      <<: *environment
      GRAPHKILN_TOKEN: ${DASHBOARD_TOKEN:?Set DASHBOARD_TOKEN in .env}
    ports: ["127.0.0.1:8700:8700"]
    volumes: [store:/store:ro]
    healthcheck:
      <<: *health
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8700/healthz')"]

  cli:
    <<: *graphkiln
    profiles: [cli]  # Started only by `docker compose run`.
    restart: "no"
    entrypoint: [graphkiln]
    command: [doctor]
    volumes: [store:/store, "${MODELS:-./examples}:/work"]

volumes:
  redis:
  state:
  store:
