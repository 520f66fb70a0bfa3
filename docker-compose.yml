# docs/guides/deploy-for-a-team.md has the steps. The passwords come from a .env file, and have no default.
name: gradcost

x-settings: &settings
  GRADCOST_DATABASE_URL: postgresql://gradcost@postgres:5432/gradcost
  PGPASSWORD: ${POSTGRES_PASSWORD:?Set it in .env, to the output of openssl rand -hex 24}
  GRADCOST_BROKER_URL: redis://:${REDIS_PASSWORD:?Set it in .env, to the output of openssl rand -hex 24}@redis:6379/0

# Each part has a tag of its own. Compose builds them in parallel, and two exports of one tag collide.
x-part: &part
  pull_policy: build
  build: {context: ., target: cpu}
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  depends_on:
    migrate: {condition: service_completed_successfully}
    redis: {condition: service_healthy}

x-worker: &worker
  <<: *part
  environment:
    <<: *settings
    HF_TOKEN: ${HF_TOKEN:-}
    GRADCOST_TIME_LIMIT_SECONDS: ${GRADCOST_TIME_LIMIT_SECONDS:-}
    GRADCOST_MEMORY_LIMIT: ${GRADCOST_MEMORY_LIMIT:-}
  volumes: ["cache:/home/gradcost/.cache"]
  # A pipeline's stages talk through shared memory.
  shm_size: 2gb
  # SIGTERM lets the running job finish. One that takes longer is run again later.
  stop_grace_period: 10m
  healthcheck:
    test: [CMD, gradcost, health, --worker]
    interval: 60s
    timeout: 20s
    start_period: 120s

services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: gradcost
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?}
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      # Over TCP, because the server that sets the database up listens on a socket alone.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, gradcost]
      interval: 5s
      retries: 20

  redis:
    image: redis:7
    restart: unless-stopped
    # It holds only wake-ups, so it saves nothing.
    command: [redis-server, --save, "", --maxmemory-policy, noeviction, --requirepass, "${REDIS_PASSWORD:?}"]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?}
    healthcheck:
      test: [CMD-SHELL, redis-cli ping | grep -q PONG]
      interval: 5s
      retries: 20

  migrate:
    <<: *part
    image: gradcost:migrate
    command: [migrate]
    environment: *settings
    restart: "no"
    healthcheck: {disable: true}
    depends_on:
      postgres: {condition: service_healthy}

  api:
    <<: *part
    image: gradcost:api
    command: [api, --host, 0.0.0.0, --port, "8000"]
    environment:
      <<: *settings
      GRADCOST_MAX_QUEUED: ${GRADCOST_MAX_QUEUED:-}
      GRADCOST_REQUESTS_PER_MINUTE: ${GRADCOST_REQUESTS_PER_MINUTE:-}
    ports: ["${GRADCOST_LISTEN:-127.0.0.1:8000}:8000"]

  worker-cpu:
    <<: *worker
    image: gradcost:cpu
    command: worker --device cpu ${GRADCOST_WORKER_FLAGS:-}

  worker-gpu:
    <<: *worker
    profiles: [gpu]
    image: gradcost:cuda
    build: {context: ., target: cuda}
    command: worker --device cuda ${GRADCOST_WORKER_FLAGS:-}
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}

volumes:
  postgres:
  cache:
