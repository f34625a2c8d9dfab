# Sentmill on one host, in containers. docs/cluster.md says what to put in .env.
name: sentmill

x-sentmill: &sentmill
  build:
    context: .
    args:
      UID: ${SENTMILL_UID:-1000}
  init: true
  environment: &environment
    SENTMILL_BROKER_URL: redis://:${SENTMILL_REDIS_PASSWORD:?set it in .env}@redis:6379/0
    SENTMILL_DATABASE_URL: postgresql://sentmill:${SENTMILL_POSTGRES_PASSWORD:?set it in .env}@postgres:5432/sentmill
  volumes:
    - store:/var/lib/sentmill/store
    - model-cache:/var/lib/sentmill/cache
    # Workers see it only so that they can write the output of a detached job.
    - type: bind
      source: ${SENTMILL_DATA:?set it in .env to the directory of your files}
      target: /data
      bind: {create_host_path: false}
  depends_on:
    redis: {condition: service_healthy}
    postgres: {condition: service_healthy}

x-checked: &checked
  interval: 15s
  timeout: 15s
  retries: 4
  start_period: 60s

x-worker: &worker
  <<: *sentmill
  restart: unless-stopped
  # Time for a training to save a checkpoint.
  stop_grace_period: 60s
  healthcheck:
    <<: *checked
    test: [CMD, sentmill, worker, --check]

services:
  redis:
    image: redis:7-alpine
    command: [redis-server, --appendonly, "yes", --maxmemory-policy, noeviction, --requirepass, "${SENTMILL_REDIS_PASSWORD}"]
    environment:
      REDISCLI_AUTH: ${SENTMILL_REDIS_PASSWORD}
    volumes: [redis:/data]
    restart: unless-stopped
    healthcheck:
      <<: *checked
      test: [CMD, redis-cli, -e, -p, "6379", ping]

  postgres:
    image: postgres:17-alpine
    command: [postgres]
    environment:
      POSTGRES_USER: sentmill
      POSTGRES_PASSWORD: ${SENTMILL_POSTGRES_PASSWORD}
    volumes: [postgres:/var/lib/postgresql/data]
    restart: unless-stopped
    healthcheck:
      <<: *checked
      # Over TCP, which the server does not offer while the image is still setting it up.
      test: [CMD, pg_isready, -h, 127.0.0.1, -p, "5432", -U, sentmill]

  cpu-worker:
    <<: *worker
    command: [worker, --pool, cpu]
    deploy:
      resources:
        limits:
          # A worker uses as many cores as its container may. 0 is all of them.
          cpus: ${SENTMILL_WORKER_CORES:-0}

  gpu-worker:
    <<: *worker
    profiles: [gpu]
    command: [worker, --pool, gpu]
    # The ranks of a training on several GPUs talk through shared memory.
    shm_size: 2gb
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

  flower:
    <<: *sentmill
    command: [flower, --address, 0.0.0.0, --port, "5555"]
    environment:
      <<: *environment
      SENTMILL_FLOWER_AUTH: admin:${SENTMILL_FLOWER_PASSWORD:?set it in .env}
    volumes: []
    ports: ["127.0.0.1:5555:5555"]
    restart: unless-stopped
    healthcheck:
      <<: *checked
      test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:5555/healthcheck')"]

  # docker compose run --rm cli score relatedness pairs.csv -o scored.csv
  cli:
    <<: *sentmill
    profiles: [cli]
    # The same for every run, so that one can fetch what another submitted.
    hostname: sentmill-cli
    command: [doctor]

volumes:
  store:
  model-cache:
  redis:
  postgres:
