# See docs/deployment.md. It needs REDIS_PASSWORD and GATEWAY_API_KEY, which scripts/compose puts in `.env`.
name: tailrace

x-redis-password: &redis-password ${REDIS_PASSWORD:?start with scripts/compose up, which generates it}
x-redis-url: &redis-url redis://:${REDIS_PASSWORD:?start with scripts/compose up, which generates it}@redis:6379

x-tailrace: &tailrace
  pull_policy: build
  init: true
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  depends_on:
    redis: {condition: service_healthy}

x-worker-environment: &worker-environment
  TAILRACE_REDIS: *redis-url
  TAILRACE_HTTP_HOST: 0.0.0.0
  TAILRACE_HTTP_PORT: "9400"
  TAILRACE_DRAIN_SECONDS: "20"
  # These are passed on only if they are set.
  TAILRACE_MODEL:
  TAILRACE_REVISION:
  TAILRACE_KV_CACHE_TOKENS:
  TAILRACE_DETERMINISTIC:
  TAILRACE_DTYPE:
  TAILRACE_KV_CACHE_DTYPE:
  TAILRACE_MAX_MODEL_LEN:
  TAILRACE_MAX_SEQS:
  TAILRACE_MAX_STEP_TOKENS:
  TAILRACE_GPU_MEMORY_FRACTION:
  TAILRACE_CUDA_GRAPHS:
  TAILRACE_ACCOUNTING:
  TAILRACE_SIGNING_KEY:
  HF_TOKEN:
  HF_HUB_OFFLINE:
  OTEL_EXPORTER_OTLP_ENDPOINT:

x-worker: &worker
  <<: *tailrace
  command: [worker]
  volumes: ["cache:/cache"]
  stop_grace_period: 30s # the drain, and 10 s to hand back what is left
  networks:
    default:
      aliases: [workers] # resolves to every worker of any kind, for Prometheus
  healthcheck:
    test: # Podman splits the arguments of a plain CMD at their spaces, so every check goes through the shell.
      - CMD-SHELL
      - python -c "from http.client import HTTPConnection as C; c = C('127.0.0.1:9400'); c.request('GET', '/readyz'); exit(c.getresponse().status != 200)"
    interval: 10s
    timeout: 5s
    start_period: 30m # for the first download

# Replicas of one service would all get the same GPU, so each GPU has a service.
x-gpu-worker: &gpu-worker
  <<: *worker
  build: {context: ., target: gpu}
  environment:
    <<: *worker-environment
    TAILRACE_DEVICE: cuda

x-stage: &stage
  build: {context: ., target: cpu}
  profiles: [split]
  stop_grace_period: 30s
  entrypoint: [torchrun, --nnodes=2, --master-addr=stage0, --master-port=29500]
  environment:
    <<: *worker-environment
    TAILRACE_THREADS: ${WORKER_THREADS:-2}
    TAILRACE_PIPELINE_PARALLEL: "2"

services:
  redis:
    image: redis:8
    user: redis
    restart: unless-stopped
    command: [redis-server, --appendonly, "yes", --aof-load-truncated, "no", --maxmemory-policy, noeviction, --requirepass, *redis-password]
    environment:
      REDISCLI_AUTH: *redis-password
    ports: ["127.0.0.1:${REDIS_PORT:-6379}:6379"]
    volumes: ["redis:/data"]
    healthcheck:
      test: [CMD-SHELL, "redis-cli -p 6379 ping | grep -q PONG"]
      interval: 2s
      timeout: 5s
      start_period: 5m # to replay the append-only file

  worker:
    <<: *worker
    image: tailrace:cpu
    build: {context: ., target: cpu}
    environment:
      <<: *worker-environment
      TAILRACE_THREADS: ${WORKER_THREADS:-2} # or each replica would take every core

  gateway:
    <<: *tailrace
    image: tailrace:gateway
    build: {context: ., target: gateway}
    command: [gateway]
    environment:
      TAILRACE_REDIS: *redis-url
      TAILRACE_QUEUE: default
      TAILRACE_HOST: 0.0.0.0
      TAILRACE_PORT: "8000"
      TAILRACE_API_KEY: default:${GATEWAY_API_KEY:?start with scripts/compose up, which generates it}
      TAILRACE_DRAIN_SECONDS: "25"
      TAILRACE_STORAGE: /var/lib/tailrace
      TAILRACE_ALLOWED_MEDIA_DOMAINS: # passed on only if it is set
    volumes: ["storage:/var/lib/tailrace"]
    ports: ["127.0.0.1:${GATEWAY_PORT:-8000}:8000"]
    stop_grace_period: 35s
    healthcheck:
      test:
        - CMD-SHELL
        - python -c "from http.client import HTTPConnection as C; c = C('127.0.0.1:8000'); c.request('GET', '/readyz'); exit(c.getresponse().status != 200)"
      interval: 10s
      timeout: 5s
      start_period: 30s

  worker-gpu0:
    <<: *gpu-worker
    profiles: [gpu]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["0"], capabilities: [gpu]}]

  worker-gpu1:
    <<: *gpu-worker
    profiles: [gpu1]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["1"], capabilities: [gpu]}]

  # The first stage is the worker. Compose stops it before the second, which it needs for its drain.
  stage0:
    <<: [*stage, *worker]
    command: [--node-rank=0, -m, tailrace, worker]
    depends_on:
      redis: {condition: service_healthy}
      stage1: {condition: service_started}

  stage1:
    <<: [*stage, *tailrace]
    command: [--node-rank=1, -m, tailrace, worker]
    volumes: ["cache:/cache"]

  prometheus:
    image: prom/prometheus:v3.5.0
    profiles: [monitoring]
    restart: unless-stopped
    ports: ["127.0.0.1:${PROMETHEUS_PORT:-9090}:9090"]
    volumes: ["./deploy/prometheus/prometheus.yml:/etc/prometheus/prometheus.yml:ro", "prometheus:/prometheus"]
    healthcheck:
      test: [CMD, wget, -q, --spider, "http://127.0.0.1:9090/-/ready"]
      interval: 10s

  grafana:
    image: grafana/grafana:12.1.0
    profiles: [monitoring]
    restart: unless-stopped
    depends_on: [prometheus]
    environment: # no account exists, so no password does: a visitor can only look
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/provisioning/dashboards/tailrace.json
    ports: ["127.0.0.1:${GRAFANA_PORT:-3000}:3000"]
    volumes:
      - ./deploy/grafana/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./deploy/grafana/datasources:/etc/grafana/provisioning/datasources:ro
    healthcheck:
      test: [CMD, wget, -q, --spider, "http://127.0.0.1:3000/api/health"]
      interval: 10s
      start_period: 1m

volumes:
  cache:
  prometheus:
  redis:
  storage:
