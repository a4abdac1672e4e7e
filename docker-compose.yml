# A fleet on one box. Copy .env.example to .env and fill it in, then:
#   docker compose up --build --wait
#   docker compose run --rm backup
name: graphmill

# Compose reads this by itself. It is named here so that no fleet starts without workers unawares.
x-profiles: ${COMPOSE_PROFILES:?add COMPOSE_PROFILES=cpu or COMPOSE_PROFILES=gpu to .env, to choose the workers. See Upgrading in docs/deployment.md}

x-health: &health
  interval: 10s
  timeout: 10s
  retries: 3
  start_period: 2m

x-is-ready: &is-ready >-
  import http.client, sys; c = http.client.HTTPConnection(sys.argv[1]);
  c.request("GET", "/readyz"); sys.exit(c.getresponse().status != 200)

x-graphmill: &graphmill
  build: .
  init: true
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-worker: &worker
  <<: *graphmill
  environment:
    GRAPHMILL_URL: http://scheduler:8470
    GRAPHMILL_TOKEN: &worker-token ${GRAPHMILL_WORKER_TOKEN:?workers have a token of their own. Add it to .env, with a new secret from `openssl rand -hex 32`. See Upgrading in docs/deployment.md}
    GRAPHMILL_PROBES: 127.0.0.1:8472
  volumes: ["cache:/var/cache/graphmill"]
  # Longer than a drain may take.
  stop_grace_period: 75s
  depends_on:
    scheduler: {condition: service_healthy}
  healthcheck:
    <<: *health
    test: [CMD, python, -c, *is-ready, "127.0.0.1:8472"]

# PostgreSQL's image, since pg_dump must be as new as the server.
x-backups: &backups
  image: &postgres postgres:17
  profiles: [backups]
  environment:
    GRAPHMILL_HOME: /var/lib/graphmill
    GRAPHMILL_DATABASE: &database postgresql://graphmill@postgres:5432/graphmill
    PGPASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
  depends_on:
    postgres: {condition: service_healthy}

services:
  postgres:
    image: *postgres
    restart: unless-stopped
    command: [postgres, -h, 0.0.0.0, -p, "5432"]
    environment:
      PGDATA: /var/lib/postgresql/data
      POSTGRES_USER: graphmill
      POSTGRES_DB: graphmill
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
    volumes: ["database:/var/lib/postgresql/data"]
    healthcheck:
      <<: *health
      # Over TCP, on which the image's temporary first server does not listen.
      test: [CMD, pg_isready, -h, 127.0.0.1, -p, "5432", -U, graphmill]

  redis:
    image: redis:7
    restart: unless-stopped
    # It holds nothing that matters, so it saves nothing.
    command:
      - redis-server
      - --bind
      - 0.0.0.0
      - --port
      - "6379"
      - --save
      - ""
      - --requirepass
      - ${REDIS_PASSWORD:?set it in .env}
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?set it in .env}
    healthcheck:
      <<: *health
      test: [CMD-SHELL, redis-cli -p 6379 ping | grep -q PONG]

  scheduler:
    <<: *graphmill
    command: [scheduler, --host, 0.0.0.0, --port, "8470"]
    environment:
      GRAPHMILL_TOKEN: ${GRAPHMILL_TOKEN:?set it in .env}
      GRAPHMILL_WORKER_TOKEN: *worker-token
      GRAPHMILL_DATABASE: *database
      PGPASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
      GRAPHMILL_BROKER: redis://:${REDIS_PASSWORD:?set it in .env}@redis:6379/0
    ports: ["${GRAPHMILL_PUBLISH:-127.0.0.1:8470}:8470"]
    volumes: ["blobs:/var/lib/graphmill"]
    depends_on:
      postgres: {condition: service_healthy}
      redis: {condition: service_healthy}
    healthcheck:
      <<: *health
      test: [CMD, python, -c, *is-ready, "127.0.0.1:8470"]

  worker:
    <<: *worker
    profiles: [cpu]
    command: [worker, --devices, cpu]

  gpu-worker:
    <<: *worker
    profiles: [gpu]
    # One worker process for each GPU that it is given. With none, it fails.
    command: [worker, --devices, gpus]
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}

  backup:
    <<: *backups
    entrypoint: [sh, /deploy/backup.sh, /backups]
    volumes:
      - blobs:/var/lib/graphmill:ro
      - ./deploy:/deploy:ro
      - ${GRAPHMILL_BACKUPS:-./backups}:/backups

  # docker compose run --rm restore /backups/20270101T030000Z
  restore:
    <<: *backups
    # It runs as root, and the scheduler as the Dockerfile's user.
    entrypoint:
      - sh
      - -ec
      - sh /deploy/restore.sh "$$@"; [ "$$1" = --check ] || chown -R 10001 "$$GRAPHMILL_HOME"
      - restore
    volumes:
      - blobs:/var/lib/graphmill
      - ./deploy:/deploy:ro
      - ${GRAPHMILL_BACKUPS:-./backups}:/backups:ro

volumes:
  database:
  blobs:
  cache:
